-- The scripts of Redis storage. Each is atomic, and runs after this first part.
--
-- A session's value in `sessions` is "version id head last_turn row". The version is random and
-- changes with each save, so a save can check that nobody came between it and its load.

local P = 'runtime:'
local function now() local t = redis.call('TIME') return t[1] .. '.' .. string.format('%06d', t[2]) end
local function alive(process) return redis.call('ZSCORE', P .. 'beats', process) end

-- A turn's array, followed on a second line by its later fields if it has any.
local function read_turn(body, n)
  local found = redis.call('HMGET', body, 't' .. n, 'x' .. n)
  return found[1] and found[2] and found[1] .. '\n' .. found[2] or found[1]
end

-- The format version and the silence that a process declared. One of format 1 declares nothing.
local function declared(process)
  local version, silence = string.match(redis.call('HGET', P .. 'processes', process) or '', '(%S+) (%S+)')
  return tonumber(version or 1), silence and tonumber(silence)
end

local function unclaimed_entries(paths)
  local entries = {}
  for _, path in ipairs(paths) do entries[#entries + 1] = redis.call('HGET', P .. 'unclaimed', path) or nil end
  return entries
end

-- The sorted set `recent` lists each scope's sessions, the most recently active first. Format 1
-- does not keep it up, so it exists only while no such process is alive. `recent_state` is absent
-- until then. Next it holds the bound from which beats go on filling the set, and last 'complete'.
local RECENT, RECENT_STATE = P .. 'recent', P .. 'recent_state'

-- A session's member of `recent`: its path, with the time, counted down, before the last part.
local function recent_member(path, value)
  local is_whole, row = pcall(cjson.decode, string.match(value or '', '%[[^\n]*') or '')
  local countdown = math.max(9e15 - (is_whole and tonumber(row[4]) or 0), 0)
  local scope, conversation = string.match(path, '^(.*\31)(.*)$')
  return scope .. string.format('%019.0f', countdown) .. conversation
end

-- The count tells whether the set was evicted, or something made or deleted a session without it.
local function recent_is_whole()
  return redis.call('ZCARD', RECENT) == redis.call('ZCARD', P .. 'paths')
end

-- `watchers:PATH` has the processes that watch a path, `watches:PROCESS` the paths of a process,
-- and `watching` the processes that have any.
local function unwatch(process, paths)
  for _, path in ipairs(paths) do
    redis.call('SREM', P .. 'watchers:' .. path, process)
    redis.call('SREM', P .. 'watches:' .. process, path)
  end
  if redis.call('EXISTS', P .. 'watches:' .. process) == 0 then
    redis.call('SREM', P .. 'watching', process)
    redis.call('UNLINK', P .. 'news:' .. process)
  end
end
local function unwatch_all(process) unwatch(process, redis.call('SMEMBERS', P .. 'watches:' .. process)) end

-- Charges are laid out as charges.py says. The hash has each row's figures, and the set its path.
local CHARGES, CHARGE_PATHS = P .. 'charges', P .. 'charge_paths'

local function merge_charge(path, figures, merge)
  local stored, merged = redis.call('HGET', CHARGES, path), {}
  if not stored then redis.call('ZADD', CHARGE_PATHS, 0, path) end
  for figure in string.gmatch(stored or '0 0 0 0 0 0', '%d+') do
    merged[#merged + 1] = string.format('%.0f', merge(tonumber(figure), figures[#merged + 1]))
  end
  redis.call('HSET', CHARGES, path, table.concat(merged, ' '))
end

local function erasure_key(owner) return P .. 'erased:' .. string.sub(redis.sha1hex(owner), 1, 16) end

--- load
-- Arguments: for each session its path, a count, and that many request ids.
-- A session whose rows cannot be read comes back without its turns, and so is seen to be damaged.
local function read_rows(value, first_id, last_id)
  local id, head, last = string.match(value, '^%S+ (%S+) (%S+) (%S+)')
  local rows, body = {value}, P .. 'session:' .. id
  for n = tonumber(head), tonumber(last) do rows[#rows + 1] = assert(read_turn(body, n)) end
  for j = first_id, last_id do
    local n = redis.call('HGET', body, 'r' .. ARGV[j])
    if n then rows[#rows + 1] = assert(read_turn(body, n)) end
  end
  return rows
end

local found, i = {}, 1
while i <= #ARGV do
  local value, count = redis.call('HGET', P .. 'sessions', ARGV[i]), tonumber(ARGV[i + 1])
  local rows = {}
  if value then
    local is_whole, read = pcall(read_rows, value, i + 2, i + 1 + count)
    rows = is_whole and read or {value}
  end
  found[#found + 1] = rows
  i = i + 2 + count
end
return found

--- unstage
redis.call('UNLINK', ARGV[1])

--- stage
-- Arguments: a hash, the ms after which it expires, and fields with their values.
redis.call('HSET', ARGV[1], unpack(ARGV, 3))
redis.call('PEXPIRE', ARGV[1], ARGV[2])

--- save
-- Arguments: the process, and for how many ms to reserve a session that it loses, or 0. Then for
-- each session its path, the version loaded, a count of words, and commands, each its length and
-- then its words. Returns the paths that had changed, and those that another process has reserved.
-- These commands are our own.
local own = {}

local is_watched = redis.call('EXISTS', P .. 'watching') == 1
function own.NEWS(path, kind)
  if not is_watched then return end
  local scope = string.match(path, '^.*\31')
  for _, process in ipairs(redis.call('SUNION', P .. 'watchers:' .. path, P .. 'watchers:' .. scope)) do
    redis.call('RPUSH', P .. 'news:' .. process, kind .. ' ' .. path)
  end
end

-- Add a batch of counts to the charges, unless it was added before. Its number is kept for 30 days.
function own.COUNT(number, counts)
  local last_batch = P .. 'last_batch:' .. ARGV[1]
  if tonumber(number) <= tonumber(redis.call('GET', last_batch) or 0) then return end
  redis.call('SET', last_batch, number, 'EX', 30 * 86400)
  local function sum(a, b) return a + b end
  for _, count in ipairs(cjson.decode(counts)) do
    local key, since, figures = unpack(count)
    local tenant, user, rest = key[1], key[1] .. '\31' .. key[2], '\31' .. table.concat(key, '\31', 3)
    local erased = redis.call('MGET', erasure_key(tenant), erasure_key(user))
    if since > tonumber(erased[1] or -1) then
      merge_charge('t\31' .. tenant .. rest, figures, sum)
      if key[2] ~= '' and since > tonumber(erased[2] or -1) then merge_charge('u\31' .. user .. rest, figures, sum) end
    end
  end
end

-- Add the `count` fields of a staged hash to a session's. Only the smaller of the two is copied.
function own.MERGE(staged, body, count)
  if redis.call('HLEN', staged) ~= tonumber(count) then error('the staged rows of a bulk write are gone') end
  local keep_body = redis.call('HLEN', body) > tonumber(count)
  local fields = redis.call('HGETALL', keep_body and staged or body)
  for i = 1, #fields, 2 do
    redis.call(keep_body and 'HSET' or 'HSETNX', keep_body and body or staged, fields[i], fields[i + 1])
  end
  redis.call('UNLINK', keep_body and staged or body)
  if not keep_body then
    redis.call('PERSIST', staged)
    redis.call('RENAME', staged, body)
  end
end

-- Search the indexes for a damaged session, whose own rows no longer say where it is listed.
function own.UNLIST(path)
  for _, process in ipairs(redis.call('SMEMBERS', P .. 'owners')) do
    local claims = redis.call('HGETALL', P .. 'claims:' .. process)
    for i = 1, #claims, 2 do
      if claims[i + 1] == path then
        redis.call('HDEL', P .. 'claims:' .. process, claims[i])
        if process ~= ARGV[1] then redis.call('SADD', P .. 'notices:' .. process, path) end
      end
    end
  end
  pcall(function() redis.call('ZREM', P .. 'queue:' .. cjson.decode(redis.call('HGET', P .. 'unclaimed', path)).queue, path) end)
  redis.call('HDEL', P .. 'unclaimed', path)
  redis.call('ZREM', P .. 'wakes', path)
end

-- Replace a session's entries in the index of reminders by these queues, each followed by its time.
-- A queue has a sorted set of paths for each tenant, and one of the tenants by their earliest time.
function own.REMIND(path, ...)
  local tenant, entries, queues = string.match(path, '^[^\31]*'), {...}, {}
  local function set(queue, due)
    local tenants = P .. 'due:' .. queue
    local paths = tenants .. '\31' .. tenant
    if due then redis.call('ZADD', paths, due, path) else redis.call('ZREM', paths, path) end
    local earliest = redis.call('ZRANGE', paths, 0, 0, 'WITHSCORES')[2]
    if earliest then redis.call('ZADD', tenants, earliest, tenant) else redis.call('ZREM', tenants, tenant) end
  end
  for queue in string.gmatch(redis.call('HGET', P .. 'reminded', path) or '', '[^\31]+') do set(queue) end
  for i = 1, #entries, 2 do
    set(entries[i], entries[i + 1])
    queues[#queues + 1] = entries[i]
  end
  if #queues > 0 then
    redis.call('HSET', P .. 'reminded', path, table.concat(queues, '\31'))
  else
    redis.call('HDEL', P .. 'reminded', path)
  end
end

local stale, reserved, i = {}, {}, 3
local keeps_recent = redis.call('EXISTS', RECENT_STATE) == 1
while i <= #ARGV do
  local value, reservation = redis.call('HGET', P .. 'sessions', ARGV[i]), P .. 'reserved:' .. ARGV[i]
  local holder = redis.call('GET', reservation)
  local j, stop = i + 3, i + 3 + tonumber(ARGV[i + 2])
  if holder and holder ~= ARGV[1] then
    reserved[#reserved + 1] = ARGV[i]
  elseif (value and string.match(value, '^%S+') or '') ~= ARGV[i + 1] then
    stale[#stale + 1] = ARGV[i]
    if ARGV[2] ~= '0' then redis.call('SET', reservation, ARGV[1], 'PX', ARGV[2]) end
  else
    while j < stop do
      local length = tonumber(ARGV[j])
      if own[ARGV[j + 1]] then
        own[ARGV[j + 1]](unpack(ARGV, j + 2, j + length))
      else
        redis.call(unpack(ARGV, j + 1, j + length))
      end
      j = j + 1 + length
    end
    if keeps_recent then
      local saved = redis.call('HGET', P .. 'sessions', ARGV[i])
      local old, new = value and recent_member(ARGV[i], value), saved and recent_member(ARGV[i], saved)
      if old and old ~= new then redis.call('ZREM', RECENT, old) end
      if new and old ~= new then redis.call('ZADD', RECENT, 0, new) end
    end
    if holder then redis.call('DEL', reservation) end
  end
  i = stop
end
return {stale, reserved}

--- session
return redis.call('HGET', P .. 'sessions', ARGV[1])

--- sessions
-- Arguments: paths. Returns those that have a session, and their values.
local paths, values = {}, {}
for _, path in ipairs(ARGV) do
  local value = redis.call('HGET', P .. 'sessions', path)
  if value then paths[#paths + 1], values[#values + 1] = path, value end
end
return {paths, values}

--- turns
-- Arguments: a session's id, the first and last turn, and the rows of each to start at and stop before.
-- Returns nil if the rows cannot be read.
local body, turns = P .. 'session:' .. ARGV[1], {}
return pcall(function()
  for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do
    local rows = {read_turn(body, n)}
    if not rows[1] then break end
    local size = cjson.decode(string.match(rows[1], '^[^\n]*'))[4]
    for seq = tonumber(ARGV[4]), math.min(size, tonumber(ARGV[5])) - 1 do
      rows[#rows + 1] = assert(redis.call('HGET', body, 'm' .. n .. '.' .. seq))
    end
    turns[#turns + 1] = rows
  end
end) and turns

--- page_end
-- Arguments: a session's id, the first and last turn, a page's bytes, and what a row counts for.
local body, room = P .. 'session:' .. ARGV[1], tonumber(ARGV[4])
local function size(field) return redis.call('HSTRLEN', body, field) end
local is_read, last = pcall(function()
  for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do
    if size('t' .. n) == 0 then return end
    room = room - size('t' .. n) - size('x' .. n)
    for seq = 0, math.huge do
      local row = size('m' .. n .. '.' .. seq)
      if row == 0 then break end
      room = room - row - ARGV[5]
      if room <= 0 then return n end
    end
  end
end)
-- If the rows are damaged, reading the turns reports it.
return is_read and last or ARGV[3]

--- marks
return redis.call('HMGET', P .. 'session:' .. ARGV[1], 'cut', 'in_use', 'latest', 'effects')

--- blob
return redis.call('HGET', P .. 'session:' .. ARGV[1], 'b' .. ARGV[2])

--- vectors
return redis.call('HMGET', P .. 'vectors:' .. ARGV[1], unpack(ARGV, 2))

--- vector_marks
local marks = {}
for i, id in ipairs(ARGV) do marks[i] = redis.call('HGET', P .. 'vectors:' .. id, 'mark') end
return marks

--- range
-- Arguments: the index, the two ends of a range of paths, and a limit. Returns paths and values.
local paths = redis.call('ZRANGEBYLEX', P .. ARGV[1], ARGV[2], ARGV[3], 'LIMIT', 0, ARGV[4])
if #paths == 0 then return {{}, {}} end
return {paths, redis.call('HMGET', P .. 'sessions', unpack(paths))}

--- recent
-- Arguments: the two ends of a scope's range of paths, an offset and a limit. Returns paths and
-- values, or nil if the set cannot be used.
if redis.call('GET', RECENT_STATE) ~= 'complete' or not recent_is_whole() then return false end
local paths = redis.call('ZRANGEBYLEX', RECENT, ARGV[1], ARGV[2], 'LIMIT', ARGV[3], ARGV[4])
if #paths == 0 then return {{}, {}} end
local scope = string.sub(ARGV[1], 2)
for i, member in ipairs(paths) do paths[i] = scope .. string.sub(member, #scope + 20) end
return {paths, redis.call('HMGET', P .. 'sessions', unpack(paths))}

--- unclaimed
-- Arguments: the queue, the two ends of a range of paths, and a limit.
return unclaimed_entries(redis.call('ZRANGEBYLEX', P .. 'queue:' .. ARGV[1], ARGV[2], ARGV[3], 'LIMIT', 0, ARGV[4]))

--- overdue
-- Arguments: the time, and a limit.
return unclaimed_entries(redis.call('ZRANGEBYSCORE', P .. 'wakes', '-inf', ARGV[1], 'LIMIT', 0, ARGV[2]))

--- due_reminders
-- Arguments: the queue, the time, and a limit. Returns ids and paths, from the tenants in turn.
local index, limit = P .. 'due:' .. ARGV[1], tonumber(ARGV[3])
local tenants, found, place = redis.call('ZRANGEBYSCORE', index, '-inf', ARGV[2], 'LIMIT', 0, limit), {}, 0
while #tenants > 0 do
  local left = {}
  for _, tenant in ipairs(tenants) do
    local path = redis.call('ZRANGEBYSCORE', index .. '\31' .. tenant, '-inf', ARGV[2], 'LIMIT', place, 1)[1]
    left[#left + 1] = path and tenant
    local id = path and string.match(redis.call('HGET', P .. 'sessions', path) or '', '^%S+ (%d+) ')
    if id then found[#found + 1] = {id, path} end
    if #found == limit then return found end
  end
  tenants, place = left, place + 1
end
return found

--- charges
-- Arguments: the two ends of a range of paths, and a limit. Returns paths and values.
local paths = redis.call('ZRANGEBYLEX', CHARGE_PATHS, ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
if #paths == 0 then return {{}, {}} end
return {paths, redis.call('HMGET', CHARGES, unpack(paths))}

--- spent
-- Arguments: the two ends of a range of paths, and a process. Returns tokens, and its last batch.
local tokens = 0
for _, path in ipairs(redis.call('ZRANGEBYLEX', CHARGE_PATHS, ARGV[1], ARGV[2])) do
  local input, output = string.match(redis.call('HGET', CHARGES, path), '^%d+ (%d+) (%d+)')
  tokens = tokens + input + output
end
return {tokens, tonumber(redis.call('GET', P .. 'last_batch:' .. ARGV[3]) or 0)}

--- erase_charges
-- Arguments: the two ends of a range of paths, a limit, the owner, the time, and for how many ms to
-- remember the erasure. Returns the number of rows deleted.
redis.call('SET', erasure_key(ARGV[4]), ARGV[5], 'PX', ARGV[6])
local paths = redis.call('ZRANGEBYLEX', CHARGE_PATHS, ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
if #paths > 0 then
  redis.call('HDEL', CHARGES, unpack(paths))
  redis.call('ZREM', CHARGE_PATHS, unpack(paths))
end
return #paths

--- restore_charges
for _, row in ipairs(cjson.decode(ARGV[1])) do merge_charge(row[1], row[2], math.max) end

--- beat
-- Arguments: the process, its format version, its silence, and that of a process that declares none.
-- Returns the time, the oldest version, and the shortest and the longest silence.
local t, oldest = now(), tonumber(ARGV[2])
local shortest, longest = tonumber(ARGV[3]), tonumber(ARGV[3])
redis.call('ZADD', P .. 'beats', t, ARGV[1])
redis.call('HSET', P .. 'processes', ARGV[1], ARGV[2] .. ' ' .. ARGV[3])
for _, process in ipairs(redis.call('ZRANGE', P .. 'beats', 0, -1)) do
  local version, silence = declared(process)
  silence = silence or tonumber(ARGV[4])
  oldest, shortest, longest = math.min(oldest, version), math.min(shortest, silence), math.max(longest, silence)
end
local state = redis.call('GET', RECENT_STATE)
if oldest < 2 or not state or (state == 'complete' and not recent_is_whole()) then
  redis.call('UNLINK', RECENT, RECENT_STATE)
  state = '-'
end
if oldest >= 2 and state ~= 'complete' then
  local paths = redis.call('ZRANGEBYLEX', P .. 'paths', state, '+', 'LIMIT', 0, 2000)
  for _, path in ipairs(paths) do
    redis.call('ZADD', RECENT, 0, recent_member(path, redis.call('HGET', P .. 'sessions', path)))
  end
  redis.call('SET', RECENT_STATE, #paths < 2000 and 'complete' or '(' .. paths[#paths])
end
-- Redis would cut a number down to an integer.
return {t, oldest, tostring(shortest), tostring(longest)}

--- claims_of
return redis.call('HGETALL', P .. 'claims:' .. ARGV[1])

--- claims_of_silent
-- Arguments: the time, and the silence of a process that declares none.
local beats = redis.call('ZRANGE', P .. 'beats', 0, -1, 'WITHSCORES')
for i = 1, #beats, 2 do
  local _, silence = declared(beats[i])
  if tonumber(beats[i + 1]) + (silence or tonumber(ARGV[2])) < tonumber(ARGV[1]) then
    redis.call('ZREM', P .. 'beats', beats[i])
  end
end
-- This is a pass of its own, since format 1 forgets a process without removing its declaration.
for _, process in ipairs(redis.call('HKEYS', P .. 'processes')) do
  if not alive(process) then redis.call('HDEL', P .. 'processes', process) end
end
for _, process in ipairs(redis.call('SMEMBERS', P .. 'watching')) do
  if not alive(process) then unwatch_all(process) end
end
local found = {}
for _, process in ipairs(redis.call('SMEMBERS', P .. 'owners')) do
  if not alive(process) then
    local claims = redis.call('HGETALL', P .. 'claims:' .. process)
    redis.call('DEL', P .. 'notices:' .. process)
    if #claims == 0 then redis.call('SREM', P .. 'owners', process) end
    found[#found + 1] = {process, claims}
  end
end
return found

--- take_notices
local paths = redis.call('SMEMBERS', P .. 'notices:' .. ARGV[1])
if #paths > 0 then redis.call('DEL', P .. 'notices:' .. ARGV[1]) end
return paths

--- watch
-- Arguments: the process, a count, that many paths to add, and the paths to remove.
for i = 3, 2 + ARGV[2] do
  redis.call('SADD', P .. 'watchers:' .. ARGV[i], ARGV[1])
  redis.call('SADD', P .. 'watches:' .. ARGV[1], ARGV[i])
end
redis.call('SADD', P .. 'watching', ARGV[1])
unwatch(ARGV[1], {unpack(ARGV, 3 + ARGV[2])})

--- take_news
-- Arguments: the process, and a limit. Returns nil unless it watches the empty path.
if redis.call('SISMEMBER', P .. 'watches:' .. ARGV[1], '') == 0 then return false end
local news = redis.call('LRANGE', P .. 'news:' .. ARGV[1], 0, ARGV[2] - 1)
if #news > 0 then redis.call('LTRIM', P .. 'news:' .. ARGV[1], #news, -1) end
return news

--- retire
unwatch_all(ARGV[1])
redis.call('ZREM', P .. 'beats', ARGV[1])
redis.call('HDEL', P .. 'processes', ARGV[1])
redis.call('DEL', P .. 'notices:' .. ARGV[1])
if redis.call('EXISTS', P .. 'claims:' .. ARGV[1]) == 0 then redis.call('SREM', P .. 'owners', ARGV[1]) end

--- take_lease
-- Arguments: the name, the process, and a tick or nothing.
local holder, last = redis.call('HGET', P .. 'leases', ARGV[1]), redis.call('HGET', P .. 'ticks', ARGV[1])
if ARGV[3] and last and tonumber(ARGV[3]) <= tonumber(last) then return 0 end
if holder and holder ~= ARGV[2] and alive(holder) then return 0 end
redis.call('HSET', P .. 'leases', ARGV[1], ARGV[2])
if ARGV[3] then redis.call('HSET', P .. 'ticks', ARGV[1], ARGV[3]) end
return 1

--- release_lease
if redis.call('HGET', P .. 'leases', ARGV[1]) == ARGV[2] then redis.call('HDEL', P .. 'leases', ARGV[1]) end

--- last_tick
return redis.call('HGET', P .. 'ticks', ARGV[1])

--- stored_version
return redis.call('GET', P .. 'schema') or 0

--- upgrade_to_1
-- Processes can open at the same moment, so each step acts only on the version before it.
redis.call('SET', P .. 'schema', 1, 'NX')

--- upgrade_to_2
-- All that format 2 adds is absent by default, so no value is rewritten.
if redis.call('GET', P .. 'schema') == '1' then redis.call('SET', P .. 'schema', 2) end
