# The first argument is the program. Every model that it may ask for is the policy.
program=$1
shift
for name in MODEL DEFAULT_OPUS_MODEL DEFAULT_SONNET_MODEL DEFAULT_HAIKU_MODEL; do
    export "ANTHROPIC_$name=$ESPALIER_MODEL"
done
export CLAUDE_CODE_SUBAGENT_MODEL="$ESPALIER_MODEL" CLAUDE_CODE_MAX_OUTPUT_TOKENS="$ESPALIER_MAX_TOKENS"
export CLAUDE_CODE_MAX_CONTEXT_TOKENS="$ESPALIER_CONTEXT"  # or it would assume 200,000, and compact too late
export CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 IS_SANDBOX=1 API_TIMEOUT_MS=86400000
export CLAUDE_CODE_ATTRIBUTION_HEADER=0  # it would change the system prompt at every request
exec "$program" --print --permission-mode bypassPermissions "$@"
