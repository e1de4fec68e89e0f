# A text model that returns (logits, loss). Run prepare.py first.
source_repo_path: ./source
target_repo_path: ./build/target
model_identity: {name: tinylm, modality: text}
source_entrypoints:
  train: train.py
  model: model.py:TinyLM
  dataset: data.py:CharDataset
runtime_assets: {model_path: ./build/weights, dataset_path: ./build/corpus.txt}
constraints: {editable_paths: [plugins/, configs/]}
acceptance: {world_size: 2, steps: 5}
