import pytest

from espalier.base.errors import InputError
from espalier.envs.protocol import Problem
from espalier.envs.sokoban import Sokoban

FIRST = "  ####\n###  #\n#@$ .#\n#  ###\n####\n"
SECOND = "######\n#+$* #\n#    #\n######\n"
CLEAN = f"; 1\n{FIRST}\n; 2\n{SECOND}"
LEVELS = [["######", "###  #", "#@$ .#", "#  ###", "######"], ["######", "#+$* #", "#    #", "######"]]
ENV = Sokoban(Sokoban.Settings())


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "levels.xsb"
    path.write_bytes(text.encode(encoding))
    return ENV.read(str(path))


def test_levels_and_their_places(tmp_path):
    places = [f"{tmp_path / 'levels.xsb'}, line {line}" for line in (2, 9)]
    assert read(tmp_path, CLEAN) == list(zip(places, LEVELS, strict=True))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace("\n", " \t\n").rstrip(), "utf-8"),
        (CLEAN.replace("\n", "\n    "), "utf-8"),
        (CLEAN.replace("\n", "\n\t"), "utf-8"),
        (CLEAN.replace(" ", "-"), "utf-8"),
        (CLEAN.replace(" ", "_"), "utf-8"),
        (CLEAN.replace(" ", "\u00a0"), "utf-8"),
        (CLEAN.replace("#@$ .#", "#@$ .# ; start here"), "utf-8"),
        (f"Level #1\n'Café'\n{FIRST}Title: One\nAuthor: Zoé\nLevel 2\n{SECOND}Solution\nrrUL\n", "cp1252"),
        (f"##########\n# My levels #\n##########\n\n# 1\n{FIRST}-----\n#2\n{SECOND}", "utf-8"),
        (f"# @author Zoe, zoe@example.org\n{FIRST}# $Revision: 2 $\n{SECOND}", "utf-8"),
        (f"{FIRST}Comment:\nIt grew from\n###\n#@#\nComment-End:\n{SECOND}Comment: short\n", "utf-8"),
        (f"{FIRST}Comment: short\n{SECOND}Comment:\nlong\nComment-End:\n", "utf-8"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    assert [rows for _, rows in read(tmp_path, text, encoding)] == LEVELS


def test_a_generated_board_keeps_its_content_through_a_file(tmp_path):
    boards = [ENV.generate(seed) for seed in range(200)]
    assert [rows for _, rows in read(tmp_path, "\n\n".join(map("\n".join, boards)))] == boards


@pytest.mark.parametrize(
    ("level", "message"),
    [
        ("#####\n# $.#\n#####", "line 2: the level has no player"),
        ("#####\n#@$.#\n# @ #\n#####", "line 4: a second player"),
        ("######\n#@$$.#\n######", r"line 2: .*boxes \(2\) and targets \(1\)"),
        ("#####\n#@$.#\n## ##", "line 4: the wall is open at column 3"),
        ("#####\n#@$.\n#####", "line 3: the wall is open at column 4"),
        ("#####\n#@$.#\n###", "line 4: the wall is open at column 4"),
        ("#####\n#@X.#\n#####", "line 3: 'X' is not a Sokoban symbol"),
        ("#####\n#@$.X\n#####", "line 3: 'X' is not a Sokoban symbol"),
        ("#####\n#PXO#\n#####", "line 3: 'P' is not a Sokoban symbol"),
        ("#####\n#@$.# start\n#####", "line 3: 's' is not a Sokoban symbol"),
        ("#####\n#@$.#\n\n#   #\n#####", "line 3: .*remove the line below"),
        ("#####\n\n#@$.#\n#####", "line 4: .*remove the line above"),
        ("#####\n#   #\n\n#@$.#\n#####", "line 2: .*remove any blank or text line"),
        ("######\n#@\t$.#\n######", "line 3: a tab"),
        ("####\n#@*#\n####", "line 2: the level is already solved"),
        ("######\n#@$#.#\n######", r"line 3: the \. at column 5 is walled off"),
        ("5#|#@$.#|5#", "line 2: .*run-length"),
        ("5#\n#@$.#\n5#", "line 2: .*run-length"),
        (f"{'#' * 101}\n#@$.#\n#####", "line 2: .*limit of 100"),
    ],
)
def test_a_malformed_level_names_its_line(tmp_path, level, message):
    with pytest.raises(InputError, match=rf"levels\.xsb, {message}"):
        read(tmp_path, f"; bad\n{level}\n\n{SECOND}")


def test_a_file_without_levels(tmp_path):
    with pytest.raises(InputError, match="holds no Sokoban level"):
        read(tmp_path, "question,answer\n1+1,2\n")


def test_a_folder_is_read_in_name_order(tmp_path):
    with pytest.raises(InputError, match="has no file that ends in"):
        ENV.read(str(tmp_path))
    for name, text in {
        "b.XSB": SECOND,
        "a.txt": FIRST,
        "README.txt": "Hi",
        "._a.txt": "\0",
        "c.png": "",
    }.items():
        (tmp_path / name).write_text(text)
    assert [rows for _, rows in ENV.read(str(tmp_path))] == LEVELS


def test_shaping_is_checked_on_the_largest_level(tmp_path):
    path = tmp_path / "levels.xsb"
    path.write_text(f"{SECOND}\n#######\n#     #\n#@$$..#\n#     #\n#     #\n#######\n\n{FIRST}")
    with pytest.raises(InputError, match="line 6 has more than 60"):
        Sokoban(Sokoban.Settings(data=str(path), shaping=0.2, max_states=60)).check(training=True)


@pytest.mark.parametrize(
    ("name", "count"), [("microban.xsb", 155), ("boxoban_unfiltered_train_000.txt", 1000)]
)
def test_public_collections(test_data, name, count):
    levels = ENV.read(str(test_data / "sokoban" / name))
    assert len({tuple(rows) for _, rows in levels}) == len(levels) == count
    for _, rows in levels:
        assert (
            f"{len(rows)} rows x {len(rows[0])} columns" in ENV.reset(Problem(rows, "")).chat[-1]["content"]
        )
