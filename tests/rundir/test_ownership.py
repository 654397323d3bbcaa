"""Only what prefray wrote, and nobody has changed, is replaced."""

from hypothesis import given
from hypothesis import strategies as st

from prefray.rundir.ownership import OwnedFiles
from tests.report.folders import make_run, page_of, updates
from tests.rundir.folders import snapshot

NAMES = st.sampled_from(["model/a", "model/b", "model/inner/c"])
ACTIONS = st.one_of(
    st.tuples(st.just("export"), st.sets(NAMES, min_size=1)),
    st.tuples(st.just("edit"), st.sets(NAMES, min_size=1)),
    st.tuples(st.just("forget"), st.just(set())),
)


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


@given(st.lists(ACTIONS, max_size=8))
def test_what_the_user_wrote_last_survives_and_nothing_else_piles_up(tmp_path_factory, actions):
    folder, scratch = tmp_path_factory.mktemp("output"), tmp_path_factory.mktemp("scratch")
    present, own, spared = {}, set(), set()
    for number, (action, names) in enumerate(actions):
        contents = {name: f"{number} {name}".encode() for name in names}
        if action == "export":
            files = {name: put(scratch / name, content) for name, content in contents.items()}
            OwnedFiles(folder).install("model", files)
            spared |= {present[name] for name in present if name in names | listed(own)} - own
            present = {name: c for name, c in present.items() if name not in listed(own)}
            own = set(contents.values())
        elif action == "edit":
            for name, content in contents.items():
                put(folder / name, content)
        else:  # As in a folder of format 1.
            (folder / ".written/model.json").unlink(missing_ok=True)
            own = set()
        present |= contents
        assert {f"model/{k}": v for k, v in snapshot(folder / "model").items()} == present
        assert set(snapshot(folder / "backup").values()) == spared


def listed(contents):
    return {content.decode().split()[1] for content in contents}


def test_a_report_replaces_its_own_page_and_backs_up_an_edited_one(tmp_path):
    page_of(make_run(tmp_path, metrics=updates(3)))
    page_of(make_run(tmp_path, metrics=updates(4)))
    assert not (tmp_path / "backup").exists()
    (tmp_path / "report.html").write_text("my remarks")
    assert "4 updates" in page_of(tmp_path).text
    assert snapshot(tmp_path / "backup") == {"1/report.html": b"my remarks"}
