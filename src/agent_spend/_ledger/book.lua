-- Books one send. The arithmetic is that of _accounting/totals.py; change the two together.
-- KEYS: the receipt, the history, the session, then each account.
-- ARGV: the request as JSON, the row as JSON, and the memo if there is one.
-- Lua's numbers are doubles: exact up to nine million dollars, and in microseconds.

local request = cjson.decode(ARGV[1])
local claim = request.claim
local receipt_key, history_key, session_key = KEYS[1], KEYS[2], KEYS[3]

local function load_session()
  local found = redis.call('HMGET', session_key,
    'spent', 'total', 'credit', 'credit_estimated', 'total_at_us', 'subtracted')
  if not found[1] then
    return {spent = 0, total = not claim.resumed and 0 or nil, credit = 0, total_at_us = 0}
  end
  return {
    spent = tonumber(found[1]), total = tonumber(found[2]), credit = tonumber(found[3]),
    credit_estimated = found[4] == '1', total_at_us = tonumber(found[5]),
    subtracted = found[6] == '1',
  }
end

local function known_cost()
  if claim.first and (claim.growth > 0 or claim.fallback) then
    return (claim.own or 0) + math.max(claim.growth, claim.fallback or 0)
  end
  return claim.own
end

local function increase_over(baseline)
  if not claim.first or not baseline then return nil end
  if claim.first < baseline then
    if not claim.restarts then return nil end
    baseline = 0
  end
  local increase = claim.first - baseline + claim.growth
  return increase <= request.max_cost and increase or nil
end

local function is_overtaken(session)
  local opening = claim.first or claim.last
  local falls = opening and session.total and opening < session.total
  return request.at_us < session.total_at_us and (request.late or falls)
end

-- Both ways of settling change the session, and return the cost, no_baseline and estimated.
local function settle_overtaken(session)
  local cost = known_cost()
  local charged_twice = claim.last and (cost or 0) or claim.credit
  if session.subtracted and charged_twice > 0 then
    session.credit, session.credit_estimated = session.credit + charged_twice, true
  end
  return cost, claim.first ~= nil, false
end

local function settle(session)
  local cost, no_baseline, estimated = claim.own, false, false
  local increase = increase_over(session.total)
  if increase then
    if claim.first < session.total then session.credit = 0 end
    local derived = math.max(claim.floor, increase - session.credit)
    estimated = session.credit_estimated and session.credit > 0
    session.credit = session.credit + derived - increase
    cost = (cost or 0) + derived
  elseif claim.last then
    session.credit = 0
    cost, no_baseline = known_cost(), claim.first ~= nil
  end
  if claim.last then
    session.total, session.total_at_us = claim.last, request.at_us
    session.subtracted = increase ~= nil
  end
  session.credit_estimated =
    (session.credit_estimated and session.credit > 0) or claim.credit_estimated
  session.credit = session.credit + claim.credit
  return cost, no_baseline, estimated
end

-- cjson would round to 14 digits.
local function number(value) return value and string.format('%.0f', value) or 'null' end
local function flag(value) return value and '1' or '0' end
local function array(values) return '[' .. table.concat(values, ',') .. ']' end

local function save_session(session, memo)
  redis.call('HSET', session_key,
    'spent', number(session.spent), 'total', number(session.total),
    'credit', number(session.credit), 'credit_estimated', flag(session.credit_estimated),
    'total_at_us', number(session.total_at_us), 'subtracted', flag(session.subtracted))
  if memo then redis.call('HSET', session_key, 'memo', memo) end
  redis.call('EXPIRE', session_key, request.keep_seconds)
end

local function add_to_history(outcome)
  local oldest_ms = (redis.call('TIME')[1] - request.keep_seconds) * 1000
  redis.call('XADD', history_key, 'MAXLEN', '~', request.keep_sends, '*',
    'send', array({ARGV[2], outcome}))
  redis.call('XTRIM', history_key, 'MINID', '~', number(oldest_ms))
  redis.call('EXPIRE', history_key, request.keep_seconds)
end

local function charge_accounts(cost, unmetered)
  for index, charge in ipairs(request.charges) do
    local amount = math.max(cost or 0, unmetered and charge.assumed or 0)
    if charge.surplus_only then amount = amount - (cost or 0) end
    redis.call('INCRBY', KEYS[3 + index], number(amount))
    redis.call('EXPIRE', KEYS[3 + index], charge.keep_seconds)
  end
end

local receipt = redis.call('GET', receipt_key)
if not receipt then
  local session = load_session()
  local overtaken = is_overtaken(session)
  local cost, no_baseline, estimated = (overtaken and settle_overtaken or settle)(session)
  session.spent = session.spent + (cost or 0)

  local outcome = table.concat({number(cost), flag(no_baseline), flag(estimated)}, ',')
  receipt = array({
    outcome, number(session.spent), number(session.total), number(session.credit),
    flag(session.credit_estimated), number(session.total_at_us), flag(session.subtracted),
  })
  -- First, because a script that fails is not rolled back, and a retry must not count again.
  redis.call('SET', receipt_key, receipt, 'EX', request.receipt_seconds)
  if request.has_session then save_session(session, not overtaken and ARGV[3]) end
  charge_accounts(cost, request.unmetered or no_baseline)
  add_to_history(outcome)
end
if not request.has_session then return {receipt, ARGV[3]} end
return {receipt, redis.call('HGET', session_key, 'memo')}
