"""The yardstick for a fit: statsmodels' GLM on all rows. python pooled_glm.py TABLE FORMULA FAMILY"""

import sys

import pandas as pd
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

FAMILIES = {"linear": families.Gaussian, "logistic": families.Binomial, "poisson": families.Poisson}


def pooled_glm(table, formula, family):
    return GLM.from_formula(formula, table, family=FAMILIES[family]()).fit()


if __name__ == "__main__":
    path, formula, family = sys.argv[1:]
    read = pd.read_csv if path.endswith(".csv") else pd.read_parquet
    print(pooled_glm(read(path), formula, family).params)
