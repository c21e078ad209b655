"""The prompt of DeepSeek-V3.2, whose checkpoint has no chat template.

Turns are laid out as DeepSeek's encoder lays them out. The words that introduce tools are ours.
"""

DEEPSEEK_V32_TEMPLATE = r"""
{%- macro offer() -%}
## Tools

To call tools, end your reply with one block of this form. It may hold several calls.
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>

Write a string as it is, with string="true". Write any other value as JSON, with string="false".
Results come back in <function_results>. In thinking mode, think about them before you go on.
These are the tools, as JSON schemas:
<functions>
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}</functions>
{% endmacro -%}

{%- macro invoke(function) -%}
    {{- '<｜DSML｜invoke name="' + function.name + '">\n' -}}
    {%- for key, value in function.arguments.items() -%}
        {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' -}}
        {{- value if value is string else value | tojson -}}
        {{- '</｜DSML｜parameter>' if loop.last else '</｜DSML｜parameter>\n' -}}
    {%- endfor -%}
    {{- '\n</｜DSML｜invoke>\n' -}}
{%- endmacro -%}

{%- macro reply_after(previous, thinks) -%}
    {{- '\n\n' if previous == 'tool' else '<｜Assistant｜>' -}}
    {{- '<think>' if thinks else '</think>' -}}
{%- endmacro -%}

{#- Thoughts are kept only since the user's last turn. -#}
{%- set question = namespace(at=-1) -%}
{%- for turn in messages -%}
    {%- if turn.role == 'user' %}{% set question.at = loop.index0 %}{% endif -%}
{%- endfor -%}

{{- '<｜begin▁of▁sentence｜>' -}}
{%- if tools and messages[0].role != 'system' %}{{ '\n\n' + offer() }}{% endif -%}
{%- for turn in messages -%}
    {%- set previous = '' if loop.first else loop.previtem.role -%}
    {%- if turn.role == 'system' -%}
        {{- '\n\n' + turn.content if previous == 'system' else turn.content -}}
        {%- if tools and loop.first %}{{ '\n\n' + offer() }}{% endif -%}
    {%- elif turn.role == 'user' -%}
        {%- if previous in ('user', 'tool') %}{{ reply_after(previous, false) }}{% endif -%}
        {{- '<｜User｜>' + turn.content -}}
    {%- elif turn.role == 'tool' -%}
        {%- if previous != 'tool' %}{{ '\n\n<function_results>' }}{% endif -%}
        {{- '\n<result>' + turn.content + '</result>' -}}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '\n</function_results>' }}{% endif -%}
    {%- else -%}
        {%- set thinks = thinking and loop.index0 > question.at -%}
        {{- reply_after(previous, thinks) -}}
        {%- if thinks %}{{ turn.reasoning_content | default('') + '</think>' }}{% endif -%}
        {{- turn.content -}}
        {%- if turn.tool_calls -%}
            {{- '\n\n<｜DSML｜function_calls>\n' -}}
            {%- for call in turn.tool_calls %}{{ invoke(call.function) }}{% endfor -%}
            {{- '</｜DSML｜function_calls>' -}}
        {%- endif -%}
        {{- '<｜end▁of▁sentence｜>' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}{{ reply_after(messages[-1].role, thinking) }}{% endif -%}
"""
