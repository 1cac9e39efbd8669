recipe: loop_recipe:train # the module is beside this file
seed: 7
run: {checkpoint_every: 50}
model: {hidden: 64}
lr: 2e-2
epochs: 30
good_enough: 0.1
