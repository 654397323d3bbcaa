from prefray.report.card import model_card
from prefray.spec.run import prepare_run
from tests.helpers import text_rows
from tests.report.folders import noise, rate, summary


def test_the_card_names_no_annotator(config):
    spec = prepare_run(config(), text_rows(2))
    rates = [rate(0.4) | {"name": "<img src=x> Ada"}, rate(0.1) | {"name": "[Bo](http://x)"}]
    found = summary(
        noise=noise(annotators={"differ": True, "rates": rates}),
        **{"steps": 1, "pairs": 2, "stopped_early": False, "setup": {"precision": "fp32"}},
    )
    card = model_card(spec.config, spec.models.policy, found, is_adapter=False, step=1)
    assert "Unexplained label noise: 0.20" in card
    assert not any(text in card for text in ("Ada", "Bo]", "<img", "http"))
