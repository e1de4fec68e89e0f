# A script with its own loss, optimizer, schedule and average of the weights. Run prepare.py first.
source_repo_path: ./source
target_repo_path: ./build/target
model_identity: {name: bytelm}
source_entrypoints:
  command: python train.py --text ../build/corpus.txt --width 16
constraints: {editable_paths: [plugins/, configs/]}
