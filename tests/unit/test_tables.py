import pytest

from gpuclaim.cli.tables import Table, lines

HEADERS = ("Host", "GPU", "State", "Reason")
ROWS = [("n1", 0, "busy", "in use by someone who has been there for long"), ("n1", 1, "free", "")]


def layout(width, rows=ROWS, **options):
    return list(lines(Table(HEADERS, lambda: rows, **options), width))


def test_in_a_pipe_a_row_is_one_line():
    assert layout(None, has_remarks=True) == [
        "Host  GPU  State  Reason",
        "n1    0    busy   in use by someone who has been there for long",
        "n1    1    free",
    ]


def test_a_long_remark_goes_below_its_row():
    assert layout(40, has_remarks=True) == [
        "Host  GPU  State  Reason",
        "n1    0    busy",
        "     in use by someone who has been",
        "     there for long",
        "n1    1    free",
    ]


def test_a_group_becomes_a_heading_where_room_is_short():
    rows = [("a-host-with-a-long-name", n, "free", "") for n in range(2)]
    assert layout(30, rows, has_remarks=True, is_grouped=True) == [
        "GPU  State  Reason",
        "a-host-with-a-long-name:",
        "0    free",
        "1    free",
    ]


def test_columns_that_do_not_fit_follow_with_the_first():
    assert layout(20, [("n1", 0, "busy", "too wide")]) == [
        "Host  GPU  State",
        "n1    0    busy",
        "",
        "Host  Reason",
        "n1    too wide",
    ]


@pytest.mark.parametrize(("name", "shown"), [("漢字", "漢字  "), ("a\nb", "a\\nb  ")])
def test_columns_line_up_whatever_the_text(name, shown):
    assert layout(80, [(name, 7, None, "")], numbers=["GPU"])[1] == f"{shown}  7  -"


def test_each_further_table_has_all_the_columns_that_name_a_row():
    assert layout(20, [("n1", 0, "busy", "too wide")], keys=2)[-1] == "n1    0    too wide"
