import heatbox  # noqa: F401  it sets environment variables that other libraries read on import
