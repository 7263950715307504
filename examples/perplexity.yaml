# How likely the clinician's note is, alone and after the dialogue.
model: HuggingFaceTB/SmolLM2-135M-Instruct
kind: score
tasks:
  alone: {prompt: "{section_text}"}
  informed: {prompt: "{dialogue}\nWrite the clinical note.", pair: "{section_text}"}
