"""Asking a language model: a mock that misbehaves, and a real server. Both listen on 127.0.0.1."""

import json
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
from conftest import GOOD, says

import medmicn_short as ms
from medmicn_short.concepts import sets

KEY = "sk-made-up-for-this-test"


BUSY = 429, {"error": {"message": "Rate limit reached"}}


@pytest.fixture(autouse=True)
def own_cache_and_key(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDMICN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_a_rate_limit_is_waited_out_and_replies_are_cached(mock):
    mock.replies = [BUSY, BUSY, GOOD, says('```json\n{"findings": ["clear lungs"]}\n```')]
    concepts = ms.generate_concepts(["ill", "well"], "mock", mock.url)
    assert concepts.findings == {"ill": ["basal haze", "nodule"], "well": ["clear lungs"]}
    assert "Model-written by mock" in concepts.origin and mock.authorization == f"Bearer {KEY}"
    assert mock.requests[0]["response_format"]["json_schema"]["strict"]
    assert ms.generate_concepts(["ill", "well"], "mock", mock.url) == concepts and len(mock.requests) == 4


ANSWER = '{"findings": ["basal haze"]}'
CUT_OFF = 200, {"choices": [{"finish_reason": "length", "message": {"role": "assistant", "content": ANSWER[:-5]}}]}


@pytest.mark.parametrize(
    "content",
    [
        f'<think>Perhaps {{"findings": ["fog"]}}.</think>\n{ANSWER}',
        f"The template opened the tag.</think>{ANSWER}",
        [{"type": "thinking", "thinking": [{"type": "text", "text": "{fog}"}]}, {"type": "text", "text": ANSWER}],
        f"Here they are:\n```json\n{ANSWER}\n```\nI hope that this helps.",
    ],
)
def test_the_answer_is_found_in_what_surrounds_it(mock, content):
    mock.replies = [says(content)]
    assert ms.generate_concepts(["ill"], "mock", mock.url).names == ["basal haze"]


def test_the_schema_is_plain_and_a_server_may_refuse_it(mock):
    mock.replies = [(400, {"error": "This type is unavailable"}), (422, {"error": "Unknown field"}), GOOD]
    assert ms.generate_concepts(["ill"], "mock", mock.url).names == ["basal haze", "nodule"]
    strict, loose, plain = (request.get("response_format") for request in mock.requests)
    assert strict["json_schema"]["schema"]["properties"]["findings"]["items"] == {"type": "string"}
    assert loose == {"type": "json_object"} and plain is None


def test_a_picture_described_in_prose_is_asked_about_again_without_it(mock):
    pictures = {"ill": [ms.load_cohort("phantom", patients=60).table.image[0]]}
    mock.replies = [says("I cannot look at X-rays."), says('{"findings": []}'), says("There is a haze."), GOOD]
    with pytest.raises(ms.InputError, match="is empty"):
        ms.generate_concepts(["ill"], "mock", mock.url, pictures=pictures)
    assert ms.generate_concepts(["ill"], "mock", mock.url, pictures=pictures).names == ["basal haze", "nodule"]
    assert [json.dumps(request).count("data:image/png") for request in mock.requests] == [1, 0, 1, 0]
    assert mock.requests[-1]["messages"][-1]["content"] == "There is a haze."


def test_a_model_that_repeats_the_example_is_noticed(mock):
    mock.replies = [GOOD, says('{"findings": ["orange breast", "thin beak"]}')]
    with pytest.warns(UserWarning, match="For well it only repeated"):
        assert "repeated" in ms.generate_concepts(["ill", "well"], "mock", mock.url).origin


def test_cached_letters_are_not_served(mock, tmp_path):
    concepts = ms.generate_concepts(["ill"], "mock", mock.url)
    next(tmp_path.glob("cache/replies/*.json")).write_text('["b", "n"]')
    assert [ms.generate_concepts(["ill"], "mock", mock.url) for _ in range(2)] == [concepts] * 2
    assert len(mock.requests) == 2


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (BUSY, "429.*try later"),
        ((401, {"error": {"message": f"Incorrect API key: {KEY}"}}), "Incorrect API key"),
        (says(None, refusal="I cannot help with that."), "is a refusal: I cannot"),
        ((400, {"error": {"message": "No such model"}}), "No such model"),
        (says(""), "is empty"),
        (says(f"<think>Perhaps {ANSWER}"), "is empty"),
        (says('{"findings": ["b", "n"]}'), "not words: 'b', 'n'"),
        (CUT_OFF, "cut off"),
        (says('{"findings": []}'), "is empty"),
        (says('{"findings": ["haze", "nod'), "not the JSON"),
        (says('{"findings": "haze"}'), "not the JSON"),
        (says("Sorry, I am no doctor."), "not the JSON.*no doctor"),
        ((200, {"choices": []}), "not a chat completion"),
        ((200, "<html>Sign in</html>"), "not a chat completion"),
    ],
)
def test_a_bad_reply_is_named_and_loses_no_good_one(mock, reply, message):
    mock.replies = [GOOD, reply]
    with pytest.raises(ms.InputError, match=message) as refusal:
        ms.generate_concepts(["ill", "well"], "mock", mock.url)
    assert KEY not in "".join(traceback.format_exception(refusal.value))

    mock.requests, mock.replies = [], [GOOD]
    ms.generate_concepts(["ill", "well"], "mock", mock.url)
    assert len(mock.requests) == 1


def test_a_silent_server_times_out(mock, monkeypatch):
    mock.replies = [(None, None)]
    monkeypatch.setattr(sets, "TIMEOUT", 0.2)
    monkeypatch.setattr(sets, "RETRIES", 0)
    with pytest.raises(ms.InputError, match="timed out"):
        ms.generate_concepts(["ill"], "mock", mock.url)


def test_images_go_only_when_asked_for_and_the_key_goes_in_no_file(mock, run_report, tmp_path):
    settings = {"llm": "mock", "llm_url": mock.url, "patients": 60, "n_examples": 5, "image_size": 32}
    ms.generate_concepts(["ill"], "mock", mock.url)
    summary = run_report("label_concepts", llm_images=2, **settings)
    assert [json.dumps(request).count("data:image/png") for request in mock.requests] == [0, 2, 2]
    assert [row["concept"] for row in summary["concepts"]] == ["basal haze", "nodule"]
    assert "example images" in ms.load_concept_set(tmp_path / "out/concept_set.json").origin
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.fixture
def real_server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, log = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "server.log"
    options = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32 --default-seed 0".split()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            yield model, f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_server(real_server, monkeypatch):
    """A test of the protocol. The concepts of so small a model are of no use."""
    monkeypatch.delenv("OPENAI_API_KEY")
    concepts = ms.generate_concepts(["pneumonia"], *real_server, modality="chest X-ray")
    assert list(concepts.findings) == ["pneumonia"] and all(concepts.findings.values())
