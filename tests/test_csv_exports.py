"""A table's CSV holds plain numbers, whatever the table shows."""

import copy
import math

from ddlbench.analysis.tables import (
    Table,
    figure,
    mebibytes,
    percentage,
    predicted,
    with_interval,
)


def test_bounds_get_their_own_columns_and_units_go_to_the_heading():
    table = Table(
        [
            {
                "samples/s": with_interval((12345.678, 1200.0, 1234567.8)),
                "accuracy": with_interval((0.935, 0.9, 0.97), percent=True),
                "parameters": 11173962,
                "change": figure(-0.25),
            },
            {"samples/s": with_interval((2.0, math.nan, math.nan))},
        ]
    )
    assert table.to_csv().splitlines() == [
        "samples/s,samples/s low,samples/s high,accuracy (%),accuracy low (%),accuracy high (%),"
        "parameters,change",
        "12345.7,1200,1234568,93.5,90,97,11173962,-0.25",
        "2,,,,,,,",
    ]
    assert "| 12,346 (1,200 to 1,234,568) | 93.5% (90.0 to 97.0) |" in table.to_markdown()


def test_a_prediction_is_still_marked_as_one():
    rows = [
        {"MiB": predicted(mebibytes(2**31)), "busy": predicted(percentage(0.45))},
        {"MiB": figure(7), "busy": "unknown"},
    ]
    assert list(rows[0].values()) == ["~2,048", "~45%"]
    assert Table(rows).to_csv().splitlines() == [
        'MiB,MiB note,"busy (%, predicted)",busy note',
        "2048,predicted,45,",
        "7,,,unknown",
    ]


def test_words_beside_a_number_get_their_own_column_and_stay_text():
    gain = with_interval((1.5, 1.25, 1.75))
    rows = [{"gain": gain.shown_as(f"faster: {gain}", "faster")}, {"gain": "=1+1"}]
    assert Table(copy.deepcopy(rows)).to_csv().splitlines() == [
        "gain,gain low,gain high,gain note",
        "1.5,1.25,1.75,faster",
        ",,,'=1+1",
    ]
