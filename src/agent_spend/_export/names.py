"""Names the attributes that several spans or metrics have. Upstream's `gen_ai` constants lag."""

SCOPE = "agent_spend"
INSTANCE = "service.instance.id"

OPERATION = "gen_ai.operation.name"
AGENT_NAME = "gen_ai.agent.name"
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
COST_SOURCE = "agent_spend.cost.source"
UNMETERED = "agent_spend.unmetered"
UNMETERED_REASON = "agent_spend.unmetered.reason"
OUTCOME = "agent_spend.outcome"
BILLING = "agent_spend.billing"
PHASE = "agent_spend.phase.name"
PHASE_OUTCOME = "agent_spend.phase.outcome"

_COUNTS = "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"
SEND_TOKENS = tuple(f"agent_spend.{it}" for it in _COUNTS)
REQUEST_TOKENS = tuple(f"agent_spend.request.{it}" for it in _COUNTS)
PHASE_TOKENS = tuple(f"agent_spend.phase.{it}" for it in _COUNTS)
