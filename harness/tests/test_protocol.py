import argparse
import json

import worker_lines


def test_a_sample_continues_from_its_split_and_decodes_greedily(tmp_path, capsys):
    (tmp_path / "ids.json").write_text("[5, 6, 7]")
    args, fed = argparse.Namespace(token_ids=tmp_path / "ids.json", split=2, generate=2), []

    def feed(ids):
        fed.append(ids)
        return [0.0, 3.0, 2.0] if ids == [7] else [1.0, 0.0, 4.0]

    worker_lines.run_sample(args, worker_lines.Phases(), feed, dtype="f32")
    *phases, result = map(json.loads, capsys.readouterr().out.splitlines())
    assert fed == [[5, 6], [7], [1]]
    assert [phase["name"] for phase in phases] == ["load", "prefill", "decode"]
    assert (result["generated"], result["logits"]) == ([1, 2], [0.0, 3.0, 2.0])
    assert result["top_two"][1] == {"ids": [2, 0], "logits": [4.0, 1.0]}
