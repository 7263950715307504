import shutil

from gpuplan.launcher.doctor.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.commands import TableJob
from tests.support.models import Plain, sentences


def test_a_resumed_run_keeps_the_date_that_its_template_began_with(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "m")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y %X.%f') }}|" + CHAT_TEMPLATE)
    job = TableJob(tmp_path, model, sentences(4), include=["prompt", "tokens"])
    job.run("--limit", 2)
    before = job.rows
    job.run()
    assert job.report["rows_resumed"] == 2
    assert job.rows[:2] == before
    assert len({row["prompt"].partition("|")[0] for row in job.rows}) == 1

    plain = Plain(model)
    tokens, _ = plain.generate(plain.tokenizer.encode(job.rows[3]["prompt"], add_special_tokens=False), 12)
    assert job.answers[3].lstrip("'") == plain.tokenizer.decode(tokens, skip_special_tokens=True).strip().lstrip("'")
