"""Images in the scheduler's steps."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuplan.job.prompt.vision import PromptImage, PromptImages
from gpuplan.launcher.engine.attention.image_blocks import image_blocks
from gpuplan.launcher.engine.base import MIN_STEP_TOKENS
from gpuplan.launcher.engine.scheduling.image_layout import ImageLayout
from gpuplan.launcher.engine.scheduling.scheduler import Scheduler
from gpuplan.launcher.request import GenerateRequest
from gpuplan.planner.plan import BatchLimits

IMAGE = 9
BLOCK_TOKENS = 6
NEW_TOKENS = 3


def request_of(id, parts, grid=None):
    """A part is a number of text tokens, or an image's name. A token of text follows each image."""
    prompt = [token for part in parts for token in ([1] * part if type(part) is int else [IMAGE] * BLOCK_TOKENS + [2])]
    each = tuple(PromptImage(b"", {}, part.encode(), BLOCK_TOKENS, grid) for part in parts if type(part) is str)
    images = PromptImages((), "", {}, each=each) if each else None
    return GenerateRequest(id, tuple(prompt), NEW_TOKENS, images=images, image_token=IMAGE)


def test_an_images_tokens_count_its_rows_and_columns_and_the_text_goes_on_from_the_largest():
    shifts = ImageLayout(request_of(0, [1, "a"], grid=(2, 3))).shifts(0, 10)
    assert (shifts + range(10)).tolist() == [
        [0, 1, 1, 1, 1, 1, 1, 4, 5, 6],
        [0, 1, 1, 1, 2, 2, 2, 4, 5, 6],
        [0, 1, 2, 3, 1, 2, 3, 4, 5, 6],
    ]


@pytest.mark.parametrize("window", [None, 8])
@given(
    st.lists(st.lists(st.integers(1, 20) | st.sampled_from("ab"), min_size=1, max_size=5), min_size=1, max_size=8),
    st.integers(1, 4),
    st.integers(1, 60),
    st.integers(104, 400),
)
def test_no_step_divides_a_block_or_exceeds_its_tokens(window, rows, sequences, step_tokens, kv_tokens):
    scheduler = Scheduler(BatchLimits(sequences, kv_tokens, step_tokens), window=window, block_tokens=BLOCK_TOKENS)
    for id, parts in enumerate(rows):
        request = request_of(id, parts)
        scheduler.add(request, list(request.prompt))
    while scheduler.running or scheduler.waiting:
        batch, sampled = scheduler.schedule()
        assert len(batch.tokens) <= max(step_tokens, BLOCK_TOKENS + MIN_STEP_TOKENS)
        blocks = list(image_blocks(batch))
        assert [len(block.positions) for block in blocks] == [BLOCK_TOKENS] * len(blocks)
        assert (batch.tokens == IMAGE).sum() == BLOCK_TOKENS * len(blocks)
        for sequence in sampled:
            sequence.tokens.append(3)
            if sequence.num_output_tokens == NEW_TOKENS:
                scheduler.finish(sequence)
