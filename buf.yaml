version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_ENUM
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  # Files that mirror Ray keep Ray's names.
  ignore_only:
    ENUM_VALUE_PREFIX:
      - protos/heliostat/api/ray
    ENUM_ZERO_VALUE_SUFFIX:
      - protos/heliostat/api/ray
    PACKAGE_VERSION_SUFFIX:
      - protos/ray
    RPC_RESPONSE_STANDARD_NAME:
      - protos/ray
breaking:
  use:
    - FILE
