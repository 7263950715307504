# A vision-language model. `python examples/tables.py` draws shapes.csv's pictures; paths start from its folder.
model: HuggingFaceTB/SmolVLM-256M-Instruct
images: image
image_args: {do_image_splitting: false} # one tile a picture; by default this processor makes up to 17
max_new_tokens: 4
# `fields` work with images too, but a model this small mostly takes the first choice.
tasks:
  colour: {prompt: "What color is the shape? Answer in one word."}
  shape: {prompt: "Is this a circle, a square or a triangle? Answer in one word."}
keep: [image, true_colour, true_shape]
metrics:
  - {reference: true_colour, prediction: colour_result, use: [accuracy, f1, kappa]}
  - {reference: true_shape, prediction: shape_result, use: [accuracy, f1, kappa]}
