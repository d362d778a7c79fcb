import pytest

from benchmarks import device


@pytest.mark.long
def test_every_check_passes_here(capsys):
    assert device.main(["--seconds", "0"]) == 0
    assert capsys.readouterr().out.count("| ok |") == len(device.CHECKS)


@pytest.mark.parametrize("found", [1.01, float("nan")])
def test_a_wrong_result_fails_the_command(found, monkeypatch, capsys):
    monkeypatch.setattr(device, "CHECKS", {"one": (lambda: (found, 1.0), 1e-3)})
    assert device.main(["--seconds", "0"]) == 1
    assert "FAILED" in capsys.readouterr().out
