# Extraction: each answer is held to the schema while it is decoded, and each top-level property becomes a column.
# The bounds on strings and lists keep a small model from repeating itself until its tokens run out.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  {dialogue}
  Extract the facts about the patient from this conversation.
max_new_tokens: 300
schema:
  type: object
  required: [age, symptoms, smokes]
  properties:
    age: {type: [integer, null], minimum: 0, maximum: 120}
    symptoms:
      type: array
      maxItems: 3
      items:
        type: object
        required: [name, since]
        properties:
          name: {type: string, maxLength: 30}
          since: {type: [string, null], maxLength: 20}
    smokes: {type: [boolean, null]}
