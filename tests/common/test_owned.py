"""Only our own files go: not the user's, nothing behind a link, and nothing that a job reads."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import files_in
from megaferry.common import owned
from megaferry.common.checksums import Crc, is_intact, signed
from megaferry.common.locks import InUse, using
from megaferry.profiles import InputError


def built(folder, **files):
    for name, text in (files or {"a": "ours", "inner/b": "ours too"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    owned.write_list(folder)
    return folder


@given(st.lists(st.binary(max_size=40), max_size=5))
def test_checksums_of_parts_add_up_to_that_of_the_whole(parts):
    assert Crc().then(*map(Crc.of, parts)) == Crc.of(b"".join(parts))


def test_no_flipped_bit_of_a_list_or_its_files_goes_unnoticed(tmp_path):
    folder = built(tmp_path)
    assert owned.damaged_files(folder) == []
    for name, content in files_in(folder).items():
        for bit in range(8 * len(content)):
            changed = bytearray(content)
            changed[bit // 8] ^= 1 << bit % 8
            (folder / name).write_bytes(changed)
            assert owned.damaged_files(folder) == [folder / name], bit
        (folder / name).write_bytes(content)


def test_a_signed_document_is_still_json():
    content = signed(json.dumps({"loss": 1.5}, indent=1))
    assert json.loads(content)["loss"] == 1.5
    assert (is_intact(content), is_intact(content.replace(b"1.5", b"1.4"))) == (True, False)


def test_removing_leaves_the_users_files_and_follows_no_link(tmp_path):
    folder, elsewhere = built(tmp_path / "out"), built(tmp_path / "elsewhere")
    (folder / "thesis.tex").write_text("mine")
    (folder / "inner/b").unlink()
    (folder / "inner").rmdir()
    (folder / "inner").symlink_to(elsewhere / "inner")
    (tmp_path / "link").symlink_to(elsewhere)
    before = files_in(elsewhere)
    owned.remove(folder)
    owned.remove(tmp_path / "link")
    assert sorted(path.name for path in folder.iterdir()) == ["inner", "thesis.tex"]
    assert files_in(elsewhere) == before
    owned.remove(elsewhere)
    assert not elsewhere.exists()


def test_a_list_cannot_name_a_file_outside_its_folder(tmp_path):
    (mine := tmp_path / "mine").write_text("mine")
    names = {"../mine": [4, 0], str(mine): [4, 0], "": [0, 0]}
    (built(tmp_path / "out") / owned.LIST).write_bytes(
        signed(json.dumps({"format": 1, "files": names}))
    )
    owned.remove(tmp_path / "out")
    assert mine.exists()


def test_what_a_job_reads_stays(tmp_path):
    before = files_in(folder := built(tmp_path))
    with using([folder / "inner"]), pytest.raises(InUse, match="a running job uses"):
        owned.remove(folder)
    assert files_in(folder) == before


def test_installing_replaces_our_files_beside_the_users_but_never_theirs(tmp_path):
    folder = built(tmp_path / "out")
    (folder / "c").write_text("mine")
    before = files_in(folder)
    with pytest.raises(InputError, match="did not write, and would replace: c"):
        owned.install(built(tmp_path / "clashing", c="new"), folder)
    assert files_in(folder) == before
    owned.install(built(tmp_path / "new", a="new"), folder)
    assert {n: text for n, text in files_in(folder).items() if n != owned.LIST} == {
        "a": b"new",
        "c": b"mine",
    }
    assert (owned.damaged_files(folder), (tmp_path / "new").exists()) == ([], False)
