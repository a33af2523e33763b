"""Models of scikit-learn, XGBoost and LightGBM."""
