# Bodies that use every field in 0.1's API docs, by path and name. Records go by these, so only add.
shared:
  - &greedy {temperature: 0, seed: 1, priority: 0, cache_salt: s, top_p: 0.9, top_k: 5}
  - &bookkeeping {user: x, safety_identifier: x, metadata: {a: b}, store: false, service_tier: auto,
      prompt_cache_key: x, prompt_cache_options: {}, prompt_cache_retention: 24h}
  - &openai {<<: [*greedy, *bookkeeping], max_tokens: 4, min_tokens: 1, "n": 2, min_p: 0.1,
      logit_bias: {"5": -100}, repetition_penalty: 1.1, presence_penalty: -2, frequency_penalty: 2,
      stop: [never], include_stop_str_in_output: true, stop_token_ids: [1], ignore_eos: true,
      add_special_tokens: false, skip_special_tokens: false, return_token_ids: true,
      request_id: x, spaces_between_special_tokens: true, best_of: 1, bad_words: []}
  - &usage {include_usage: true, continuous_usage_stats: true}
  - &schema {type: object, properties: {a: {const: 1}}, required: [a], additionalProperties: false}
  - &format {type: json_schema, schema: *schema}
  - &hi {role: user, content: Hi}

generations: # each is sent twice: whole, and streamed
  /v1/completions:
    text: {<<: *openai, prompt: Hi, echo: true, logprobs: 2, suffix: ""}
    beams: {prompt: [[5], [6]], use_beam_search: true, "n": 2, length_penalty: 0.5, max_tokens: 2}
    stopped: {prompt: Hi, structured_outputs: {choice: [abc]}, stop: b}
  /v1/chat/completions:
    text: {<<: *openai, messages: [*hi], logprobs: true, top_logprobs: 2, max_completion_tokens: 3,
      add_generation_prompt: true, continue_final_message: false, chat_template_kwargs: {a: 1},
      reasoning_effort: low, prediction: {type: content, content: x}, echo: false,
      verbosity: medium, modalities: [text]}
    format: {messages: [*hi], response_format: {type: json_schema, json_schema: {schema: *schema}}}
    call:
      messages:
        - {role: developer, content: [{type: text, text: Be brief.}]}
        - *hi
        - role: assistant
          content: null
          tool_calls: [{id: c, type: function, function: {name: f, arguments: "{}"}}]
          unknown: ignored
        - {role: tool, tool_call_id: c, content: "1"}
      tools: [{type: function, function: {name: f, parameters: *schema}}]
      tool_choice: {type: function, function: {name: f}}
      parallel_tool_calls: false
  /v1/responses:
    text: {<<: [*greedy, *bookkeeping], input: Hi, instructions: Be brief., text: {format: *format},
      reasoning: {effort: low}, chat_template_kwargs: {}, stream_options: {}, max_tool_calls: 1,
      client_metadata: {}, background: false, top_logprobs: 0, truncation: disabled,
      include: [reasoning.encrypted_content]}
    cut: {input: Hi, max_output_tokens: 2, text: {format: *format}}
    call:
      input:
        - *hi
        - {type: function_call, call_id: c, name: f, arguments: "{}"}
        - {type: function_call_output, call_id: c, output: "1"}
      tools: [{type: function, name: f, parameters: *schema, strict: true}]
      tool_choice: required
      parallel_tool_calls: false
  /v1/messages:
    text: {<<: *greedy, messages: [*hi], system: Be brief., max_tokens: 40, stop_sequences: ["1"],
      output_config: {format: *format, effort: low}, thinking: {type: disabled}, metadata: {},
      service_tier: auto, speed: fast, inference_geo: us, diagnostics: {}, cache_control: {},
      context_management: {}, mcp_servers: []}
    call:
      messages:
        - *hi
        - {role: assistant, content: [{type: tool_use, id: c, name: f, input: {}}]}
        - {role: user, content: [{type: tool_result, tool_use_id: c, content: "1"}]}
      max_tokens: 200
      tools: [{name: f, input_schema: *schema}]
      tool_choice: {type: any, disable_parallel_tool_use: true}

when streamed:
  /v1/completions: {stream_options: *usage}
  /v1/chat/completions: {stream_options: *usage}

others:
  /tokenize: {text: {prompt: Hi}, chat: {messages: [*hi]}}
  /detokenize: {tokens: {tokens: [50, 51]}}
  /v1/messages/count_tokens: {chat: {messages: [*hi]}}
  /v1/completions:
    unknown model: {prompt: Hi, model: other}
    bad value: {prompt: Hi, top_p: 7}
  /v1/messages: {bad value: {messages: [*hi], max_tokens: 1, top_p: 7}}
