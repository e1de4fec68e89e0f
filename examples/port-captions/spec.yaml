# An image-and-text model with its own collate function. Run prepare.py first.
source_repo_path: ./source
target_repo_path: ./build/target
model_identity: {name: captioner, modality: image-text}
source_entrypoints:
  train: scripts/fit.py
  model: captioner/network.py:Captioner
  dataset: captioner/pictures.py:Pictures
runtime_assets:
  model_path: ./build/checkpoint.pth
  dataset_path: ./build/captions.jsonl
  image_root: ./build/images
constraints: {editable_paths: [plugins/, configs/]}
acceptance: {world_size: 2, steps: 5}
