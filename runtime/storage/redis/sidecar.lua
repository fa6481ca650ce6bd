-- What processes share through Redis beside the record. Every key expires.
--
-- The arguments are a batch of operations: each is a count, and that many words.

local P = 'runtime:front:'
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local INBOX_LIFE, INBOX_SIZE = 10, 10000
-- Callers come late. Making up this many seconds keeps a high rate from falling short.
local CATCH_UP = 0.05
-- A process that waits asks again within LONGEST_WAIT, or loses its place after PLACE_LIFE.
local SHORTEST_WAIT, LONGEST_WAIT, PLACE_LIFE, LEASE_LIFE = 0.02, 0.25, 0.75, 15

local ops = {}

function ops.send(process, letter)
  local inbox = P .. 'inbox:' .. process
  redis.call('XADD', inbox, 'MAXLEN', '~', INBOX_SIZE, '*', 'letter', letter)
  redis.call('EXPIRE', inbox, INBOX_LIFE)
end

function ops.read(process, ...)
  redis.call('XDEL', P .. 'inbox:' .. process, ...)
end

function ops.ping() return 1 end

-- A meter says until when its requests and tokens are paid for. See Pace in scheduler/rates.py.
local function load(name)
  local found = redis.call('HMGET', P .. 'meter:' .. name, 'requests', 'tokens', 'pause', 'credit')
  for i = 1, 4 do found[i] = tonumber(found[i]) or 0 end
  return {requests = found[1], tokens = found[2], pause = found[3], credit = found[4]}
end

local function opens_at(meter) return math.max(meter.requests, meter.tokens, meter.pause) end

local function save(name, meter)
  local key = P .. 'meter:' .. name
  for field, value in pairs(meter) do redis.call('HSET', key, field, string.format('%.6f', value)) end
  redis.call('EXPIRE', key, math.ceil(math.max(opens_at(meter) - now, 0)) + 60)
end

local function owe(meter, seconds)
  local covered = math.min(seconds, meter.credit)
  meter.credit = meter.credit - covered
  if seconds > covered then
    meter.tokens = math.max(meter.tokens, now - CATCH_UP) + seconds - covered
  end
end

function ops.hold(name, lease)
  redis.call('ZADD', P .. 'calls:' .. name, now + LEASE_LIFE, lease)
  redis.call('EXPIRE', P .. 'calls:' .. name, LEASE_LIFE)
end

function ops.release(name, lease)
  redis.call('ZREM', P .. 'calls:' .. name, lease)
end

local function wait_for(name, cap, ignore_pause)
  local meter = load(name)
  if ignore_pause then meter.pause = 0 end
  local wait = opens_at(meter) - now
  if tonumber(cap) > 0 then
    redis.call('ZREMRANGEBYSCORE', P .. 'calls:' .. name, '-inf', now)
    if redis.call('ZCARD', P .. 'calls:' .. name) >= tonumber(cap) then
      wait = math.max(wait, SHORTEST_WAIT)
    end
  end
  return wait
end

local function charge(lease, name, cap, request, tokens)
  request, tokens = tonumber(request), tonumber(tokens)
  if tonumber(cap) > 0 then ops.hold(name, lease) end
  if request + tokens > 0 then
    local meter = load(name)
    if request > 0 then meter.requests = math.max(meter.requests, now - CATCH_UP) + request end
    owe(meter, tokens)
    save(name, meter)
  end
end

-- Start a call now, or charge nothing: nobody books ahead. Gives the milliseconds to wait, and
-- whether the tenant is the cause. Processes take turns at an endpoint; '' takes no place in line.
function ops.take(lease, process, patient, tenant, t_cap, t_request, t_tokens,
                  endpoint, cap, request, tokens)
  local line, places = P .. 'line:' .. endpoint, P .. 'places:' .. endpoint
  local function leave(who)
    redis.call('ZREM', line, who)
    redis.call('ZREM', places, who)
  end
  local function refuse(wait, cause) return {math.ceil(math.min(wait, LONGEST_WAIT) * 1000), cause} end

  local wait = wait_for(tenant, t_cap)
  if wait > 0 then
    leave(process)
    return refuse(wait, 1)
  end
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', places, '-inf', now)) do leave(gone) end
  local first = redis.call('ZRANGE', line, 0, 0)[1]
  wait = wait_for(endpoint, cap, patient == '0')
  if first and first ~= process then wait = math.max(wait, 0) + SHORTEST_WAIT / 4 end
  if wait > 0 then
    if process ~= '' then
      redis.call('ZADD', line, 'NX', now, process)
      redis.call('ZADD', places, now + PLACE_LIFE, process)
      redis.call('EXPIRE', line, 2)
      redis.call('EXPIRE', places, 2)
    end
    return refuse(wait, 0)
  end
  leave(process)
  charge(lease, tenant, t_cap, t_request, t_tokens)
  charge(lease, endpoint, cap, request, tokens)
  return {0, 0}
end

function ops.correct(name, estimate, used)
  local meter, refund = load(name), estimate - used
  if refund <= 0 then
    owe(meter, -refund)
  else
    local unpaid = math.min(refund, math.max(meter.tokens - now, 0))
    meter.tokens = meter.tokens - unpaid
    meter.credit = math.max(meter.credit, math.min(meter.credit + refund - unpaid, estimate + 0))
  end
  save(name, meter)
end

function ops.pause(name, seconds)
  local meter = load(name)
  meter.pause = math.max(meter.pause, now + seconds)
  save(name, meter)
end

local answers, i = {}, 1
while i <= #ARGV do
  local last = i + tonumber(ARGV[i])
  answers[#answers + 1] = ops[ARGV[i + 1]](unpack(ARGV, i + 2, last)) or false
  i = last + 1
end
return answers
