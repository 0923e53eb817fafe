import json
import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import BrokenRowError
from common.prompts.content import media_in, media_part, source_of
from common.prompts.media import MediaAccess, read_media
from common.prompts.messages import to_messages
from common.prompts.prompt_set import PromptSet, Rejects
from tests.support.loopback import serving

TEXT = {"type": "text", "text": "What?"}


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, TEXT]}]}


@pytest.mark.parametrize(
    "row",
    [
        asking({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}),
        asking({"type": "image_url", "image_url": "a.png"}),
        asking({"type": "input_image", "image_url": "a.png"}),
        asking({"type": "image", "image": "a.png", "text": None}),
        asking({"type": "image", "path": "a.png"}),
        asking({"type": "image", "index": 0}) | {"images": [{"bytes": None, "path": "a.png"}]},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "a.png"},
        {"prompt": "What?", "Image": "a.png"},
    ],
)
def test_every_spelling_of_an_image_reads_alike_and_reads_back(row):
    messages = to_messages(row)
    assert messages[0]["content"] == [media_part("image", "a.png"), TEXT]
    assert to_messages({"messages": messages}) == messages


def test_bytes_become_data_uris_and_a_marker_without_a_file_stays_text():
    sound = {"type": "input_audio", "input_audio": {"data": "YWJj", "format": "wav"}}
    row = asking(sound, {"type": "video", "video": {"bytes": b"xyz"}})
    assert list(map(read_media, media_in(to_messages(row)))) == [b"abc", b"xyz"]
    assert to_messages({"prompt": "Is <image> a tag?"})[0]["content"] == "Is <image> a tag?"


KEYS = ["type", "text", "image", "images", "image_url", "url", "data", "bytes", "input_audio"]
VALUES = st.recursive(
    st.none() | st.integers() | st.binary(max_size=3) | st.sampled_from([*KEYS, "<image>", "\0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_any_content_is_read_or_refused_by_row(content, images):
    try:
        messages = to_messages(
            {"messages": [{"role": "user", "content": content}], "images": images}
        )
        located = MediaAccess().located(messages, "/nowhere")
    except BrokenRowError:
        return
    assert all(
        source_of(part).startswith("data:") for part in media_in(json.loads(json.dumps(located)))
    )


def test_paths_start_at_the_data_file_and_tell_prompts_apart(tmp_path):
    (tmp_path / "a b.png").touch(), (tmp_path / "c.png").touch(), os.mkfifo(tmp_path / "pipe")
    names = ["a b.png", f"file://{tmp_path}/a%20b.png", "c.png", "pipe", "s3://bucket/a.png"]
    file, rejects = tmp_path / "rows.csv", Rejects()
    file.write_text("prompt,image\n" + "".join(f"What?,{name}\n" for name in names))
    first, same, other = PromptSet(str(file)).read(rejects)
    assert source_of(media_in(first.messages)[0]) == str(tmp_path / "a b.png")
    assert first.key == same.key != other.key
    assert (rejects.count, rejects.first) == (
        2,
        f"{file}:5: the image {tmp_path}/pipe is not a file",
    )


def test_a_row_from_the_hub_names_only_files_under_the_media_root(tmp_path):
    (tmp_path / "media").mkdir(), (tmp_path / "media/a.png").touch(), (tmp_path / "b.png").touch()
    inside, outside = (to_messages({"prompt": "What?", "image": n}) for n in ("a.png", "../b.png"))
    access = MediaAccess(str(tmp_path / "media"))
    assert source_of(media_in(access.located(inside, None))[0]) == f"{tmp_path}/media/a.png"
    with pytest.raises(BrokenRowError, match="outside --media-root"):
        access.located(outside, None)
    with pytest.raises(BrokenRowError, match="needs --media-root"):
        MediaAccess().located(inside, None)


def test_a_url_is_fetched_only_if_allowed_and_then_travels_with_its_row(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "a").write_bytes(b"abc"), (tmp_path / "large").write_bytes(bytes(2**20 + 1))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as server:
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in ("a", "large", "gone")]
        file, rejects = tmp_path / "rows.jsonl", Rejects()
        file.write_text("".join(json.dumps({"prompt": "?", "image": url}) + "\n" for url in urls))
        assert not list(PromptSet(str(file)).read(rejects))
        prompts = PromptSet(str(file), access=MediaAccess(may_fetch=True, max_mb=1))
        [(_, (good, large, gone))] = prompts.parts({0: range(3)})
    assert "needs --fetch-media" in rejects.first
    assert (read_media(media_in(good.messages)[0]), good.key) == (b"abc", next(prompts.read()).key)
    assert "larger than" in large.problem
    assert "404" in gone.problem
