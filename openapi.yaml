openapi: 3.1.0
info:
  title: icd-server
  description: An OpenAI-compatible inference server that hallucinates less, by Induce-then-Contrast Decoding
  license:
    name: MIT OR Apache-2.0
    identifier: MIT OR Apache-2.0
  version: 0.1.0
paths:
  /health:
    get:
      summary: Whether the process lives.
      operationId: health
      responses:
        '200':
          description: It does
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Status'
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
      security:
      - {}
  /metrics:
    get:
      summary: Metrics in Prometheus's text format.
      operationId: metrics
      responses:
        '200':
          description: The metrics
          content:
            text/plain:
              schema:
                type: string
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /openapi.yaml:
    get:
      summary: This specification.
      operationId: specification
      responses:
        '200':
          description: The specification
          content:
            application/yaml:
              schema:
                type: object
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
      security:
      - {}
  /ready:
    get:
      summary: Whether the engine makes progress and the server is not shutting down.
      operationId: ready
      responses:
        '200':
          description: It is ready
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Status'
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
      security:
      - {}
  /v1/chat/completions:
    post:
      summary: Answers a conversation.
      operationId: create_chat_completion
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/ChatRequest'
            example:
              messages:
              - role: user
                content: Hello
              max_tokens: 16
        required: true
      responses:
        '200':
          description: The answer, or with `stream` its chunks and then `[DONE]`
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Envelope_ChatChoice'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      enum:
                      - '[DONE]'
                    - type: string
                      contentSchema:
                        anyOf:
                        - $ref: '#/components/schemas/Envelope_ChatDeltaChoice'
                        - $ref: '#/components/schemas/ErrorResponse'
                      contentMediaType: application/json
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/completions:
    post:
      summary: Continues raw prompts, or scores them.
      operationId: create_completion
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/CompletionRequest'
            example:
              prompt: Paris is
              max_tokens: 8
        required: true
      responses:
        '200':
          description: The answer, or with `stream` its chunks and then `[DONE]`
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Envelope_CompletionChoice'
            text/event-stream:
              schema:
                type: object
                required:
                - data
                properties:
                  data:
                    anyOf:
                    - type: string
                      enum:
                      - '[DONE]'
                    - type: string
                      contentSchema:
                        anyOf:
                        - $ref: '#/components/schemas/Envelope_CompletionChoice'
                        - $ref: '#/components/schemas/ErrorResponse'
                      contentMediaType: application/json
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/detect:
    post:
      summary: Marks the tokens of a text that its source does not support or, with no source, that the model doubts.
      operationId: detect
      requestBody:
        content:
          application/json:
            schema:
              $ref: '#/components/schemas/Query'
            example:
              source: Ada was born in London.
              text: She was born in Paris.
        required: true
      responses:
        '200':
          description: A score for each token, and the flagged spans
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Detection'
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/models:
    get:
      summary: Lists the model's names. Those that end in `:plain` turn contrast off.
      operationId: list_models
      responses:
        '200':
          description: The names
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ModelList'
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
  /v1/models/{model}:
    get:
      summary: Describes one of the model's names.
      operationId: retrieve_model
      parameters:
      - name: model
        in: path
        required: true
        schema:
          type: string
      responses:
        '200':
          description: The model
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/Model'
        default:
          description: An error
          content:
            application/json:
              schema:
                $ref: '#/components/schemas/ErrorResponse'
components:
  schemas:
    Alternative:
      type: object
      required:
      - token
      - logprob
      - bytes
      properties:
        token:
          type: string
        logprob:
          type: number
          format: float
          description: Under the contrasted distribution, before temperature. -9999 for a token that the cut rules out.
        bytes:
          type: array
          items:
            type: integer
            format: int32
            minimum: 0
    CallDelta:
      type: object
      description: 'Only a call''s first delta has its id, type and name: clients join the strings of later ones.'
      required:
      - index
      - function
      properties:
        index:
          type: integer
          minimum: 0
        id:
          type:
          - string
          - 'null'
        type:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ToolKind'
        function:
          $ref: '#/components/schemas/FunctionDelta'
    Chat:
      type: object
      required:
      - messages
      properties:
        messages:
          type: array
          items:
            $ref: '#/components/schemas/Message'
          minItems: 1
        contrast_messages:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Message'
          description: The weak stream is the original model reading these messages instead.
        documents:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Document'
          description: Passages to answer from. The weak stream is the original model without them.
        detect:
          type:
          - boolean
          - 'null'
          description: Adds a `detection` to each choice. Its source is `documents`, else the conversation's tool results, else none.
        logprobs:
          type:
          - boolean
          - 'null'
        top_logprobs:
          type:
          - integer
          - 'null'
          maximum: 20
          minimum: 0
        response_format:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ResponseFormat'
        tools:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Tool'
        tool_choice:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ToolChoice'
        parallel_tool_calls:
          type:
          - boolean
          - 'null'
        chat_template_kwargs:
          type:
          - object
          - 'null'
          description: More variables for the chat template, such as `enable_thinking`.
    ChatChoice:
      type: object
      required:
      - index
      - message
      - logprobs
      - finish_reason
      properties:
        index:
          type: integer
          minimum: 0
        message:
          $ref: '#/components/schemas/Reply'
        logprobs:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ChatLogprobs'
        finish_reason:
          $ref: '#/components/schemas/FinishReason'
        detection:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Detection'
            description: With `detect`.
    ChatDeltaChoice:
      type: object
      required:
      - index
      - delta
      - logprobs
      - finish_reason
      properties:
        index:
          type: integer
          minimum: 0
        delta:
          $ref: '#/components/schemas/Delta'
        logprobs:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ChatLogprobs'
        finish_reason:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/FinishReason'
        detection:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Detection'
            description: With `detect`, in the last chunk and without `tokens`.
    ChatLogprobs:
      type: object
      required:
      - content
      - refusal
      properties:
        content:
          type: array
          items:
            $ref: '#/components/schemas/TokenLogprob'
        refusal:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/TokenLogprob'
    ChatRequest:
      allOf:
      - $ref: '#/components/schemas/Frame'
      - $ref: '#/components/schemas/Chat'
      - $ref: '#/components/schemas/Options'
      description: Describes the body for the specification. Its parts are read one by one, so that errors can name their field.
    Completion:
      type: object
      required:
      - prompt
      properties:
        prompt:
          $ref: '#/components/schemas/Prompt'
        echo:
          type:
          - boolean
          - 'null'
          description: Repeats the prompt before the answer, and scores it if `logprobs` is set.
        logprobs:
          type:
          - integer
          - 'null'
          description: How many of the likeliest tokens to list beside each one.
          maximum: 20
          minimum: 0
    CompletionChoice:
      type: object
      required:
      - index
      - text
      - logprobs
      - finish_reason
      properties:
        index:
          type: integer
          minimum: 0
        text:
          type: string
        logprobs:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/CompletionLogprobs'
        finish_reason:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/FinishReason'
    CompletionLogprobs:
      type: object
      description: The first token of an echoed prompt has null logprobs.
      required:
      - tokens
      - token_logprobs
      - top_logprobs
      - text_offset
      properties:
        tokens:
          type: array
          items:
            type: string
        token_logprobs:
          type: array
          items:
            type:
            - number
            - 'null'
            format: double
        top_logprobs:
          type: array
          items:
            type:
            - object
            - 'null'
            additionalProperties:
              type: number
              format: float
            propertyNames:
              type: string
        text_offset:
          type: array
          items:
            type: integer
            minimum: 0
          description: In code points.
    CompletionRequest:
      allOf:
      - $ref: '#/components/schemas/Frame'
      - $ref: '#/components/schemas/Completion'
      - $ref: '#/components/schemas/Options'
      description: Describes the body for the specification.
    Content:
      oneOf:
      - type: string
      - type: array
        items:
          $ref: '#/components/schemas/TextPart'
    ContrastReport:
      type: object
      description: The contrast that was applied.
      required:
      - alpha
      - beta
      - weak
      - changed_tokens
      properties:
        alpha:
          type: number
          format: float
        beta:
          type: number
          format: float
        weak:
          type: string
          description: '`messages`, `documents`, or those of `model`, `adapter` and `prompt` that make the server''s, joined by `+`.'
        changed_tokens:
          type: integer
          description: Tokens at which contrast overruled the original's first choice.
          minimum: 0
    Delta:
      type: object
      properties:
        role:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Role'
        content:
          type:
          - string
          - 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        tool_calls:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/CallDelta'
    Detection:
      allOf:
      - $ref: '#/components/schemas/Findings'
      - type: object
        required:
        - id
        - object
        - model
        - method
        - usage
        properties:
          id:
            type: string
          object:
            type: string
          model:
            type: string
          method:
            $ref: '#/components/schemas/Method'
          usage:
            $ref: '#/components/schemas/DetectionUsage'
    DetectionUsage:
      type: object
      required:
      - prompt_tokens
      - total_tokens
      - cached_tokens
      properties:
        prompt_tokens:
          type: integer
          description: Tokens read, over all windows.
          minimum: 0
        total_tokens:
          type: integer
          minimum: 0
        cached_tokens:
          type: integer
          description: Of those, how many came from the prefix cache.
          minimum: 0
    Document:
      oneOf:
      - type: string
      - type: object
        required:
        - text
        properties:
          title:
            type:
            - string
            - 'null'
          text:
            type: string
      description: A passage to answer from.
    Envelope_ChatChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - choices
      - usage
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - message
            - logprobs
            - finish_reason
            properties:
              index:
                type: integer
                minimum: 0
              message:
                $ref: '#/components/schemas/Reply'
              logprobs:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/ChatLogprobs'
              finish_reason:
                $ref: '#/components/schemas/FinishReason'
              detection:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/Detection'
                  description: With `detect`.
        usage:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Usage'
            description: In a stream, only in the chunk that `include_usage` adds.
        contrast:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ContrastReport'
            description: Null when contrast is off. In a stream, only each choice's last chunk has the key.
    Envelope_ChatDeltaChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - choices
      - usage
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - delta
            - logprobs
            - finish_reason
            properties:
              index:
                type: integer
                minimum: 0
              delta:
                $ref: '#/components/schemas/Delta'
              logprobs:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/ChatLogprobs'
              finish_reason:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/FinishReason'
              detection:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/Detection'
                  description: With `detect`, in the last chunk and without `tokens`.
        usage:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Usage'
            description: In a stream, only in the chunk that `include_usage` adds.
        contrast:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ContrastReport'
            description: Null when contrast is off. In a stream, only each choice's last chunk has the key.
    Envelope_CompletionChoice:
      type: object
      required:
      - id
      - object
      - created
      - model
      - choices
      - usage
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
        model:
          type: string
        choices:
          type: array
          items:
            type: object
            required:
            - index
            - text
            - logprobs
            - finish_reason
            properties:
              index:
                type: integer
                minimum: 0
              text:
                type: string
              logprobs:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/CompletionLogprobs'
              finish_reason:
                oneOf:
                - type: 'null'
                - $ref: '#/components/schemas/FinishReason'
        usage:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Usage'
            description: In a stream, only in the chunk that `include_usage` adds.
        contrast:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ContrastReport'
            description: Null when contrast is off. In a stream, only each choice's last chunk has the key.
    ErrorDetail:
      type: object
      required:
      - message
      - type
      - param
      - code
      properties:
        message:
          type: string
        type:
          type: string
        param:
          type:
          - string
          - 'null'
        code:
          type: string
    ErrorResponse:
      type: object
      required:
      - error
      properties:
        error:
          $ref: '#/components/schemas/ErrorDetail'
    Findings:
      type: object
      required:
      - threshold
      - hallucinated
      - score
      - spans
      properties:
        threshold:
          type: number
          format: float
        hallucinated:
          type: boolean
          description: Whether any token reaches the threshold.
        score:
          type: number
          format: float
          description: The worst token's score.
        tokens:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/Token'
          description: Left out of a streamed chat answer.
        spans:
          type: array
          items:
            $ref: '#/components/schemas/Span'
    FinishReason:
      type: string
      enum:
      - stop
      - length
      - tool_calls
    Frame:
      type: object
      properties:
        model:
          type:
          - string
          - 'null'
          description: Absent means the served model.
        stream:
          type:
          - boolean
          - 'null'
        stream_options:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/StreamOptions'
    Function:
      type: object
      required:
      - name
      properties:
        name:
          type: string
        description:
          type:
          - string
          - 'null'
        parameters:
          type:
          - object
          - 'null'
          description: A JSON schema for the arguments.
    FunctionCall:
      type: object
      required:
      - name
      - arguments
      properties:
        name:
          type: string
        arguments:
          type: string
          description: A JSON object, as text.
    FunctionDelta:
      type: object
      required:
      - arguments
      properties:
        name:
          type:
          - string
          - 'null'
        arguments:
          type: string
    FunctionName:
      type: object
      required:
      - name
      properties:
        name:
          type: string
    Message:
      type: object
      required:
      - role
      properties:
        role:
          $ref: '#/components/schemas/Role'
        content:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Content'
        name:
          type:
          - string
          - 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        tool_calls:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/ToolCall'
        tool_call_id:
          type:
          - string
          - 'null'
    Method:
      type: string
      enum:
      - grounded
      - closed_book
      - classifier
    Model:
      type: object
      required:
      - id
      - object
      - created
      - owned_by
      - max_model_len
      properties:
        id:
          type: string
        object:
          type: string
        created:
          type: integer
          format: int64
        owned_by:
          type: string
        max_model_len:
          type: integer
          description: The most tokens in a prompt and its answer.
          minimum: 0
    ModelList:
      type: object
      required:
      - object
      - data
      properties:
        object:
          type: string
        data:
          type: array
          items:
            $ref: '#/components/schemas/Model'
    NamedSchema:
      type: object
      properties:
        schema:
          type:
          - object
          - 'null'
    OffsetUnit:
      type: string
      enum:
      - codepoint
      - utf8
      - utf16
    Options:
      type: object
      properties:
        contrast:
          type:
          - boolean
          - 'null'
          description: '`false` decodes with the original model alone.'
        contrast_alpha:
          type:
          - number
          - 'null'
          format: double
          description: Tokens less likely than this share of the likeliest are never chosen.
          maximum: 1
          minimum: 0
        contrast_beta:
          type:
          - number
          - 'null'
          format: double
          description: The weight of the original model. Lower is a stronger contrast.
          maximum: 100
          exclusiveMinimum: 0
        max_tokens:
          type:
          - integer
          - 'null'
          minimum: 0
        max_completion_tokens:
          type:
          - integer
          - 'null'
          description: Wins over `max_tokens`.
          minimum: 0
        n:
          type:
          - integer
          - 'null'
          maximum: 128
          minimum: 1
        temperature:
          type:
          - number
          - 'null'
          format: float
          description: 0 is greedy.
          maximum: 2
          minimum: 0
        top_p:
          type:
          - number
          - 'null'
          format: float
          maximum: 1
          minimum: 0
        top_k:
          type:
          - integer
          - 'null'
          format: int64
          description: 0 or -1 keeps every token.
        min_p:
          type:
          - number
          - 'null'
          format: float
          maximum: 1
          minimum: 0
        seed:
          type:
          - integer
          - 'null'
          format: int64
        stop:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Strings'
        logit_bias:
          type:
          - object
          - 'null'
          description: From token ids to numbers between -100 and 100.
          additionalProperties:
            type: number
            format: float
          propertyNames:
            type: string
        presence_penalty:
          type:
          - number
          - 'null'
          format: float
          description: From -2 to 2.
        frequency_penalty:
          type:
          - number
          - 'null'
          format: float
          description: From -2 to 2.
        repetition_penalty:
          type:
          - number
          - 'null'
          format: float
          maximum: 100
          minimum: 0.01
        ignore_eos:
          type:
          - boolean
          - 'null'
        cache_salt:
          type:
          - string
          - 'null'
          description: Only requests with the same salt share cached prefixes.
    PartKind:
      type: string
      enum:
      - text
    Prompt:
      oneOf:
      - $ref: '#/components/schemas/SinglePrompt'
      - type: array
        items:
          $ref: '#/components/schemas/SinglePrompt'
    PromptDetails:
      type: object
      required:
      - cached_tokens
      properties:
        cached_tokens:
          type: integer
          minimum: 0
    Query:
      type: object
      required:
      - text
      properties:
        text:
          type: string
          description: The text to check. `answer` is an alias.
        source:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Strings'
            description: What the text should keep to. `contexts` is an alias.
        question:
          type:
          - string
          - 'null'
        threshold:
          type:
          - number
          - 'null'
          format: double
          description: Tokens that score this much are flagged. The default is the method's own.
          maximum: 1
          minimum: 0
        offsets:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/OffsetUnit'
        method:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/Method'
            description: The default is `closed_book` with no source, else `classifier` if the server has one, else `grounded`.
        cache_salt:
          type:
          - string
          - 'null'
          description: Only requests with the same salt share cached prefixes.
    Reply:
      type: object
      required:
      - role
      - content
      - refusal
      properties:
        role:
          $ref: '#/components/schemas/Role'
        content:
          type:
          - string
          - 'null'
        refusal:
          type:
          - string
          - 'null'
        reasoning_content:
          type:
          - string
          - 'null'
        tool_calls:
          type:
          - array
          - 'null'
          items:
            $ref: '#/components/schemas/ToolCall'
    ResponseFormat:
      oneOf:
      - type: object
        required:
        - type
        properties:
          type:
            type: string
            enum:
            - text
      - type: object
        required:
        - type
        properties:
          type:
            type: string
            enum:
            - json_object
      - type: object
        required:
        - json_schema
        - type
        properties:
          json_schema:
            $ref: '#/components/schemas/NamedSchema'
          type:
            type: string
            enum:
            - json_schema
    Role:
      type: string
      enum:
      - system
      - developer
      - user
      - assistant
      - tool
    SinglePrompt:
      oneOf:
      - type: string
      - type: array
        items:
          type: integer
          format: int32
          minimum: 0
    Span:
      type: object
      required:
      - text
      - start
      - end
      - score
      properties:
        text:
          type: string
        start:
          type: integer
          minimum: 0
        end:
          type: integer
          description: Exclusive.
          minimum: 0
        score:
          type: number
          format: float
          description: From 0 to 1; higher is worse.
    Status:
      type: object
      required:
      - status
      properties:
        status:
          type: string
    StreamOptions:
      type: object
      properties:
        include_usage:
          type:
          - boolean
          - 'null'
    Strings:
      oneOf:
      - type: string
      - type: array
        items:
          type: string
    TextPart:
      type: object
      required:
      - type
      - text
      properties:
        type:
          $ref: '#/components/schemas/PartKind'
        text:
          type: string
    Token:
      allOf:
      - $ref: '#/components/schemas/Span'
      - type: object
        required:
        - hallucinated
        properties:
          hallucinated:
            type: boolean
    TokenLogprob:
      allOf:
      - $ref: '#/components/schemas/Alternative'
      - type: object
        required:
        - top_logprobs
        - original_logprob
        - weak_logprob
        - changed
        properties:
          top_logprobs:
            type: array
            items:
              $ref: '#/components/schemas/Alternative'
          original_logprob:
            type: number
            format: float
          weak_logprob:
            type:
            - number
            - 'null'
            format: float
            description: Null when contrast is off.
          changed:
            type: boolean
            description: Whether contrast overruled the original's first choice here.
    Tool:
      type: object
      required:
      - type
      - function
      properties:
        type:
          $ref: '#/components/schemas/ToolKind'
        function:
          $ref: '#/components/schemas/Function'
    ToolCall:
      type: object
      required:
      - id
      - function
      properties:
        id:
          type: string
        type:
          oneOf:
          - type: 'null'
          - $ref: '#/components/schemas/ToolKind'
        function:
          $ref: '#/components/schemas/FunctionCall'
    ToolChoice:
      oneOf:
      - $ref: '#/components/schemas/ToolMode'
      - type: object
        required:
        - function
        properties:
          function:
            $ref: '#/components/schemas/FunctionName'
    ToolKind:
      type: string
      enum:
      - function
    ToolMode:
      type: string
      enum:
      - none
      - auto
      - required
    Usage:
      type: object
      required:
      - prompt_tokens
      - completion_tokens
      - total_tokens
      - prompt_tokens_details
      properties:
        prompt_tokens:
          type: integer
          minimum: 0
        completion_tokens:
          type: integer
          minimum: 0
        total_tokens:
          type: integer
          minimum: 0
        prompt_tokens_details:
          $ref: '#/components/schemas/PromptDetails'
  securitySchemes:
    api_key:
      type: http
      scheme: bearer
security:
- {}
- api_key: []
