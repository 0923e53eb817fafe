import json

from common.runtime import progress


def test_the_time_left_is_told_once_a_whole_unit_was_done_in_this_attempt(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    told = progress.Progress(file := tmp_path / "progress.json", quiet=True)
    told.plan("prompts", 100, done=40)
    told.begin("working")

    def left_at(second, done):
        clock[0] = second
        told.update(done, now=True)
        return json.loads(file.read_text())["seconds_left"]

    assert [left_at(10, 40.01), left_at(20, 50)] == [None, 100]
