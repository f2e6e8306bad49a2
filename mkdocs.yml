site_name: tracereel
strict: true
theme: { name: mkdocs, highlightjs: false }
markdown_extensions: [tables, fenced_code]
plugins:
  - tracereel: { quality: !ENV [TRACEREEL_QUALITY, hd] }
nav:
  - Home: index.md
  - Lessons: [offload.md, dataloader.md, pipeline.md, paging.md, compare.md]
  - Guides: [recording.md, embedding.md]
  - Reference: [reference.md, trace-format.md, architecture.md, benchmarks.md, limits.md]
