-- What processes share through Redis beside the record. Every key expires.
--
-- The arguments are a batch of operations: each is a count, and that many words.

local P = 'runtime:front:'
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local INBOX_LIFE, INBOX_SIZE = 10, 10000
-- A call that starts up to this many seconds late does not delay the next one. Callers are always a
-- little late, so a high rate would otherwise never be reached.
local CATCH_UP = 0.05
-- A refused process asks again within LONGEST_WAIT seconds. If it has not after QUEUE_LIFE, it is
-- dropped from the endpoint's queue. A call in flight is forgotten unless renewed within LEASE_LIFE.
local SHORTEST_WAIT, LONGEST_WAIT, QUEUE_LIFE, LEASE_LIFE = 0.02, 0.25, 0.75, 15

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

-- Rate limits. A budget belongs to a tenant or an endpoint, and has these keys:
--   meter:NAME   when its requests, its tokens and a 429's pause next allow a call, and its credit
--   calls:NAME   the leases of its calls in flight, by when they expire
--   line:NAME    the processes that wait for an endpoint, by when they began to
--   places:NAME  the same processes, by when they are dropped unless they ask again
-- Costs arrive in seconds. The arithmetic is that of Pace in scheduler/rates.py.

local function load(name)
  local found = redis.call('HMGET', P .. 'meter:' .. name, 'requests', 'tokens', 'pause', 'credit')
  for i = 1, 4 do found[i] = tonumber(found[i]) or 0 end
  return {requests = found[1], tokens = found[2], pause = found[3], credit = found[4]}
end

local function opens_at(budget) return math.max(budget.requests, budget.tokens, budget.pause) end

local function save(name, budget)
  local key = P .. 'meter:' .. name
  for field, value in pairs(budget) do redis.call('HSET', key, field, string.format('%.6f', value)) end
  redis.call('EXPIRE', key, math.ceil(math.max(opens_at(budget) - now, 0)) + 60)
end

local function charge_tokens(budget, seconds)
  local covered = math.min(seconds, budget.credit)
  budget.credit = budget.credit - covered
  if seconds > covered then
    budget.tokens = math.max(budget.tokens, now - CATCH_UP) + seconds - covered
  end
end

-- Count a call as in flight, or renew its lease.
function ops.hold(name, lease)
  redis.call('ZADD', P .. 'calls:' .. name, now + LEASE_LIFE, lease)
  redis.call('EXPIRE', P .. 'calls:' .. name, LEASE_LIFE)
end

function ops.release(name, lease)
  redis.call('ZREM', P .. 'calls:' .. name, lease)
end

local function seconds_to_wait(name, cap, ignore_pause)
  local budget = load(name)
  if ignore_pause then budget.pause = 0 end
  local wait = opens_at(budget) - now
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
    local budget = load(name)
    if request > 0 then budget.requests = math.max(budget.requests, now - CATCH_UP) + request end
    charge_tokens(budget, tokens)
    save(name, budget)
  end
end

-- Charge a call to its tenant and its endpoint if both let it start now, and otherwise charge nothing.
-- Returns the milliseconds to wait, which are 0 on success, and 1 if the tenant is the cause.
-- Refused processes queue for the endpoint and are served in order. The process '' does not queue.
function ops.take(lease, process, obeys_pause, tenant, t_cap, t_request, t_tokens,
                  endpoint, cap, request, tokens)
  local queue, expiries = P .. 'line:' .. endpoint, P .. 'places:' .. endpoint
  local function leave(who)
    redis.call('ZREM', queue, who)
    redis.call('ZREM', expiries, who)
  end
  local function refuse(wait, cause) return {math.ceil(math.min(wait, LONGEST_WAIT) * 1000), cause} end

  local wait = seconds_to_wait(tenant, t_cap)
  if wait > 0 then
    leave(process)
    return refuse(wait, 1)
  end
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now)) do leave(gone) end
  local first = redis.call('ZRANGE', queue, 0, 0)[1]
  wait = seconds_to_wait(endpoint, cap, obeys_pause == '0')
  if first and first ~= process then wait = math.max(wait, 0) + SHORTEST_WAIT / 4 end
  if wait > 0 then
    if process ~= '' then
      redis.call('ZADD', queue, 'NX', now, process)
      redis.call('ZADD', expiries, now + QUEUE_LIFE, process)
      redis.call('EXPIRE', queue, 2)
      redis.call('EXPIRE', expiries, 2)
    end
    return refuse(wait, 0)
  end
  leave(process)
  charge(lease, tenant, t_cap, t_request, t_tokens)
  charge(lease, endpoint, cap, request, tokens)
  return {0, 0}
end

-- Replace the estimated cost of a call's tokens with the cost of those it used.
function ops.correct(name, estimate, used)
  local budget, refund = load(name), estimate - used
  if refund <= 0 then
    charge_tokens(budget, -refund)
  else
    local unpaid = math.min(refund, math.max(budget.tokens - now, 0))
    budget.tokens = budget.tokens - unpaid
    budget.credit = math.max(budget.credit, math.min(budget.credit + refund - unpaid, estimate + 0))
  end
  save(name, budget)
end

-- Stop an endpoint's calls for some seconds, after a 429.
function ops.pause(name, seconds)
  local budget = load(name)
  budget.pause = math.max(budget.pause, now + seconds)
  save(name, budget)
end

local answers, i = {}, 1
while i <= #ARGV do
  local last = i + tonumber(ARGV[i])
  answers[#answers + 1] = ops[ARGV[i + 1]](unpack(ARGV, i + 2, last)) or false
  i = last + 1
end
return answers
