# Four ways to ask for the same summary, each scored against the clinician's note. See docs/recipes.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_new_tokens: 40
include: [finish_reason]
tasks:
  no_template:
    chat: false
    prompt: "{dialogue}\nSummarise this conversation in one sentence.\n"
  ask_first:
    prompt: "Summarise this conversation in one sentence.\n{dialogue}"
  ask_last:
    prompt: "{dialogue}\nSummarise this conversation in one sentence.\n"
  shown:
    messages:
      - role: user
        content: "Doctor: Do you drink?\nPatient: A glass of wine at weekends.\nSummarise this conversation in one sentence."
      - role: assistant
        content: The patient drinks wine occasionally.
      - role: user
        content: "Doctor: What is wrong?\nPatient: My knee has hurt for a week.\nSummarise this conversation in one sentence."
      - role: assistant
        content: The patient has had knee pain for one week.
    prompt: "{dialogue}\nSummarise this conversation in one sentence."
metrics:
  - reference: section_text
    prediction: [no_template_result, ask_first_result, ask_last_result, shown_result]
    use: [rouge]
