# Long answers of uneven length.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: |
  {section_text}
  Write the conversation between the doctor and the patient that led to this note.
max_new_tokens: 300
