# Query, train and bench, with no dump: training runs the target itself.
# It has the variables of dflash, and one more. docs/recipes.md explains them.
extends: dflash
pipeline:
  global_vars:
    train_engine: hf

  task_1: null

  task_2:
    args:
      data.offline_data_path: null
      data.data_path: /scratchspace/data
      data.engine: <<global_vars.train_engine>>
