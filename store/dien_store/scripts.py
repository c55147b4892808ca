"""The Lua scripts for users' keys and the catalogue. Each declares all its keys and is safe to repeat."""

from dien_store import keys

# Follows a definition of `read(key, rows)` and `write(key, other_key, rows)`. KEYS: each user's deletion, data key and
# maybe one more. ARGV: two options, then each user's expected state and rows. Where the state is not the expected one,
# it is returned and nothing is written, so that the caller can revise the rows.
_FOR_EACH_USER = """
local results, width = {}, #KEYS / (#ARGV / 2 - 1)
for n = 1, #ARGV / 2 - 1 do
    local first, rows = (n - 1) * width + 1, ARGV[2 * n + 2]
    local state = (redis.call('GET', KEYS[first]) or '') .. read(KEYS[first + 1], rows)
    results[n] = state == ARGV[2 * n + 1] and write(KEYS[first + 1], KEYS[first + 2], rows) or state
end
return results
"""
_READ_NOTHING = "local function read() return '' end"

# Returns each string's new length.
APPEND_ROWS = f"""{_READ_NOTHING}
local function write(key, _, rows)
    local length = redis.call('APPEND', key, rows)
    redis.call('EXPIRE', key, '{keys.IDLE_SECONDS}')
    return length
end {_FOR_EACH_USER}"""

PUT_PROFILES = f"""{_READ_NOTHING}
local function write(profile, history, packed)
    redis.call('SET', profile, packed, 'EX', '{keys.IDLE_SECONDS}')
    return redis.call('EXPIRE', history, '{keys.IDLE_SECONDS}')
end {_FOR_EACH_USER}"""

# Options: the cap, and the first time of the future. A user's rows are the earliest time, then one event a line, with
# a `-` before each to remove. The state includes the stored events from that time on. A sorted set that passes 128
# members, even briefly, takes three times the memory permanently, so it is trimmed after every 28.
ADD_EVENTS = rf"""
local function read(history, rows)
    local stored = redis.call('ZRANGEBYLEX', history, '[' .. string.sub(rows, 1, {keys.TIME_DIGITS}), '+')
    return #stored > 0 and '\n' .. table.concat(stored, '\n') or ''
end
local function write(history, profile, rows)
    local members = {{}}
    for event in string.gmatch(rows, '\n%-([^\n]+)') do redis.call('ZREM', history, event) end
    for event in string.gmatch(rows, '\n(%d[^\n]*)') do members[#members + 1], members[#members + 2] = '0', event end
    for first = 1, #members, 56 do
        redis.call('ZADD', history, unpack(members, first, math.min(first + 55, #members)))
        local past = redis.call('ZLEXCOUNT', history, '-', '(' .. ARGV[2])
        redis.call('ZREMRANGEBYRANK', history, past, '{-1 - keys.FUTURE_KEPT}')
        if past > tonumber(ARGV[1]) then redis.call('ZREMRANGEBYRANK', history, '0', past - ARGV[1] - 1) end
    end
    redis.call('EXPIRE', history, '{keys.IDLE_SECONDS}')
    return redis.call('EXPIRE', profile, '{keys.IDLE_SECONDS}')
end {_FOR_EACH_USER}"""

# Replaces the prefix ARGV[1] of a string by ARGV[2], unless another writer has changed it.
REPLACE_PREFIX = """
local value = redis.call('GET', KEYS[1])
if value and string.sub(value, 1, #ARGV[1]) == ARGV[1] then
    redis.call('SET', KEYS[1], ARGV[2] .. string.sub(value, #ARGV[1] + 1), 'KEEPTTL')
end
"""

# KEYS: the deletion, events, impressions and the user's other keys. ARGV: the time. The deletion also lists the times
# of the rows that are dated after it. DEL comes first, as a full Redis then allows the SET.
DELETE_USER = rf"""
local times, listed = {{ARGV[1]}}, {{}}
local events = table.concat(redis.call('ZRANGEBYLEX', KEYS[2], '[' .. ARGV[1], '+'), '\n')
local earlier = string.gsub(redis.call('GET', KEYS[1]) or '', ' ', '\n')
for row in string.gmatch(earlier .. '\n' .. events .. '\n' .. (redis.call('GET', KEYS[3]) or ''), '[^\t\n]+') do
    local time = string.sub(row, 1, {keys.TIME_DIGITS})
    if time >= ARGV[1] and not listed[time] then times[#times + 1], listed[time] = time, true end
end
redis.call('DEL', unpack(KEYS))
redis.call('SET', KEYS[1], table.concat(times, ' '))
"""

# KEYS: the items and their change stream. ARGV: the changed ids, then a command on the items and its arguments.
CHANGE_ITEMS = f"""
redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3))
redis.call('XADD', KEYS[2], 'MAXLEN', '{keys.CHANGES_KEPT}', '*', 'ids', ARGV[1])
"""

# Returns the features of the first items of ARGV. It stops early where they are large, so that other reads interleave.
READ_ITEMS = """
local found, bytes = {}, 0
while #found < #ARGV and bytes < 100000 do
    local step = (#found == 0 or bytes > 1000 * #found) and 4 or 32
    for _, packed in ipairs(redis.call('HMGET', KEYS[1], unpack(ARGV, #found + 1, math.min(#found + step, #ARGV)))) do
        found[#found + 1], bytes = packed, bytes + (packed and #packed or 0)
    end
end
return found
"""
