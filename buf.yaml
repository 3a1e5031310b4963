version: v2
modules:
  - path: .
    includes: [api]
lint:
  use: [BASIC]
  except: [PACKAGE_DIRECTORY_MATCH]
breaking:
  use: [FILE]
