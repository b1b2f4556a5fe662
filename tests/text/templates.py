"""Chat templates in the manner of each family: they have its markers, and make its demands of a conversation."""

CHATML = """{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}
{{ '<|im_start|>assistant\n' }}"""
SMOLLM2 = "{% if messages[0].role != 'system' %}<|im_start|>system\nI am SmolLM<|im_end|>\n{% endif %}" + CHATML

QWEN = r"""
{%- if tools %}Reply with <tool_call> to use one of {{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + ('result' if m.role == 'tool' else m.role) + '\n' + (m.content or '') }}
    {%- for call in m.tool_calls %}
        {%- set given = call.function.arguments %}
        {{- '<tool_call>' + call.function.name + (given if given is string else given | tojson) + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
"""

# It presents tools, unless told not to, and never reads `tool_calls`.
SMOLLM3 = r"""
{%- if tools and '/system_override' not in messages[0].content %}SmolLM has {{ tools }} for <tool_call>{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + ('user' if m.role == "tool" else m.role) + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' + ('' if enable_thinking is undefined or enable_thinking else '<think>\n\n</think>\n') }}
"""

LLAMA3 = r"""
{%- if tools is not none %}Use {"name": ..., "parameters": ...} for {{ tools | tojson(indent=4) }}{% endif %}
{%- for m in messages %}
    {{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '<|end_header_id|>' }}
    {%- if 'tool_calls' in m %}
        {{- raise_exception('one call a turn') if m.tool_calls | length != 1 }}
        {{- m.tool_calls[0].function.name + m.tool_calls[0].function.arguments | tojson }}
    {%- else %}{{ m.content | trim }}{% endif %}
    {{- '<|eot_id|>' }}
{%- endfor %}
"""

_MISTRAL = r"""
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception('ids have nine characters') }}{% endmacro %}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{%- for m in messages %}
    {%- if m.tool_calls is defined %}
        {%- for call in m.tool_calls %}WRITE{{ call.function.arguments | tojson }}#{{ checked(call.id) }}{% endfor %}
    {%- elif m.role == "tool" %}[TOOL_RESULTS]{{ m.content }}#{{ checked(m.tool_call_id) }}[/TOOL_RESULTS]
    {%- else %}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}
"""
MISTRAL = _MISTRAL.replace("WRITE", "[TOOL_CALLS][{{ call.function.name }}")
MISTRAL_SPACED = _MISTRAL.replace("WRITE", "[TOOL_CALLS] [{{ call.function.name }}")
MISTRAL_V11 = _MISTRAL.replace("WRITE", "[TOOL_CALLS]{{ call.function.name }}[ARGS]")

TAKES_TURNS = """
{%- for m in messages %}
    {{- raise_exception('no system, and take turns') if m.role != ['user', 'assistant'][loop.index0 % 2] }}
    {{- '<' + m.role + '>' + m.content }}
{%- endfor %}
"""
DROPS_SYSTEM = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
ALWAYS_THINKS = CHATML + "<think>\n\n"

# It prints any role, and never reads `tool_calls`.
GRANITE = r"""
{%- if tools %}Use <|tool_call|> and a list for {{ tools | tojson }}
{%- elif thinking %}Write <think></think> and then <response></response>{% endif %}
{%- for m in messages %}{{ '<|start_of_role|>' + m.role + '<|end_of_role|>' + m.content }}{% endfor %}
{{- '<|start_of_role|>assistant<|end_of_role|>' }}
"""

PHI4_MINI = r"""
{%- for message in messages %}
    {{- '<|' + message.role + '|>' + message.content }}
    {{- '<|tool|>' + message['tools'] + '<|/tool|>' if message.role == 'system' and 'tools' in message }}<|end|>
{%- endfor %}<|assistant|>
"""

QWEN_CODER = r"""
{%- if tools %}Write <tool_call><function=f><parameter=p> for {{ tools | tojson }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + ('result' if m.role == 'tool' else m.role) + '\n' + (m.content or '') }}
    {%- for call in m.tool_calls %}<function={{ call.function.name }}>
        {%- for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}
    {%- endfor %}
{%- endfor %}
"""

# It shows one call of a message, takes instructions only from the first, and names a result after the call before it.
HARMONY = r"""
{%- set latest = namespace(name=none) %}
{{- '<|start|>system<|message|>Effort: ' + reasoning_effort | default('medium') + '<|end|>' }}
{%- set told = messages[0].content if messages[0].role in ('system', 'developer') else '' %}
{%- if told or tools %}<|start|>developer<|message|>{{ told }}
    {%- for tool in tools or [] %}{{ ' ' + tool.function.name + ': ' + tool.function.description }}{% endfor %}<|end|>
{%- endif %}
{%- for m in messages %}
    {%- if 'tool_calls' in m %}
        {{- raise_exception('text or reasoning, not both') if m.content and m.thinking }}
        {%- set said, call = m.content or m.thinking, m.tool_calls[0].function %}
        {%- set latest.name = 'functions.' + call.name %}
        {{- '<|start|>assistant<|channel|>analysis<|message|>' + said + '<|end|>' if said }}
        {{- '<|start|>assistant to=' + latest.name + '<|channel|>commentary json<|message|>' }}
        {{- call.arguments | tojson }}<|call|>
    {%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'tool' %}<|start|>{{ latest.name }}<|message|>{{ m.content }}<|end|>
    {%- elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""
