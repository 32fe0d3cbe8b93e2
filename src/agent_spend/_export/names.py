"""Names the attributes. The `gen_ai` ones are spelled out here because upstream's constants lag."""

SCOPE = "agent_spend"
INSTANCE = "service.instance.id"

OPERATION = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
PROVIDER = "gen_ai.provider.name"
SESSION = "gen_ai.conversation.id"
MODEL = "gen_ai.request.model"
TOKEN_TYPE = "gen_ai.token.type"
ERROR_TYPE = "error.type"
TOKENS = (
    "gen_ai.usage.input_tokens",
    "gen_ai.usage.output_tokens",
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
)

RUNTIME = "agent_spend.runtime"
COST = "agent_spend.cost.usd"
SEND_TOKENS = (
    "agent_spend.input_tokens",
    "agent_spend.output_tokens",
    "agent_spend.cache_read_tokens",
    "agent_spend.cache_write_tokens",
)
COST_SOURCE = "agent_spend.cost.source"
UNMETERED = "agent_spend.unmetered"
UNMETERED_REASON = "agent_spend.unmetered.reason"
OUTCOME = "agent_spend.outcome"
SESSION_COST = "agent_spend.session.cost.usd"
SESSION_REPORTED_COST = "agent_spend.session.reported_cost.usd"
BILLING = "agent_spend.billing"
ORIGIN = "agent_spend.origin"
UNPROMPTED = "agent_spend.unprompted"
STOPPED_BY = "agent_spend.stopped_by"

REQUEST_COST = "agent_spend.request.cost.usd"
REQUEST_TIER = "agent_spend.request.tier"
REQUEST_PROVISIONAL = "agent_spend.request.provisional"
REQUEST_TOKENS = (
    "agent_spend.request.input_tokens",
    "agent_spend.request.output_tokens",
    "agent_spend.request.cache_read_tokens",
    "agent_spend.request.cache_write_tokens",
)
SUBAGENT_COST = "agent_spend.subagent.cost.usd"

BUDGET_KEY = "agent_spend.budget.key"
BUDGET_PERIOD = "agent_spend.budget.period"

PHASE = "agent_spend.phase.name"
PHASE_OUTCOME = "agent_spend.phase.outcome"
PHASE_COST = "agent_spend.phase.cost.usd"
PHASE_SENDS = "agent_spend.phase.sends"
PHASE_UNMETERED_SENDS = "agent_spend.phase.unmetered_sends"
PHASE_TOKENS = (
    "agent_spend.phase.input_tokens",
    "agent_spend.phase.output_tokens",
    "agent_spend.phase.cache_read_tokens",
    "agent_spend.phase.cache_write_tokens",
)
