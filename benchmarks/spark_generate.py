"""Random floats and a label from dbldatagen on local Spark, written as Parquet.

python spark_generate.py FOLDER ROWS COLUMNS
"""

import json
import os
import sys
import time

import dbldatagen
from pyspark.sql import SparkSession


def main(folder: str, rows: int, columns: int) -> None:
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
    with builder.config("spark.driver.memory", "4g").getOrCreate() as spark:
        began = time.perf_counter()
        (
            dbldatagen.DataGenerator(spark, rows=rows, partitions=os.cpu_count())
            .withColumn("r", "float", expr="rand()", numColumns=columns)
            .withColumn("target", "int", expr="floor(rand() * 2)")
            .build()
            .write.parquet(folder)
        )
        print(json.dumps({"seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
