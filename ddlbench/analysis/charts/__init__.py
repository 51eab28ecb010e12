"""The charts. Each module turns `ResultTables` into a list of figures, which may be empty.

To add a chart, write a module like memory.py and show it in a cell of 4_analysis.ipynb:

    from ddlbench.analysis.charts import my_chart
    notebook.show(my_chart.figures(analysis.tables))

points.py and lines.py draw the two usual kinds of chart. Importing this package imports Altair,
which takes seconds.
"""

from ddlbench.analysis.charts.categories import side_by_side
from ddlbench.analysis.charts.layers import along_the_model

__all__ = ["along_the_model", "side_by_side"]
