def assert_bad_input(result, *words):
    errors = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert result.returncode == 2, result.stderr
    assert len(errors) == 1, result.stderr
    assert errors[0].startswith("error: ")
    assert all(word in errors[0] for word in words), errors[0]
