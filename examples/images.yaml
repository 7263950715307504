# A vision-language model. `python examples/tables.py` draws shapes.csv's pictures; paths start from its folder.
model: HuggingFaceTB/SmolVLM-256M-Instruct
images: image
prompt: What is drawn here?
image_args: {do_image_splitting: false} # one tile a picture; by default this processor makes up to 17
fields:
  Colour: [red, green, blue]
  Shape: [circle, square, triangle]
keep: [image, true_colour, true_shape]
metrics:
  - {reference: true_colour, prediction: Colour, use: [accuracy, f1, kappa]}
  - {reference: true_shape, prediction: Shape, use: [accuracy, f1, kappa]}
