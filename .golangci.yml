version: "2"
linters:
  default: standard
  enable:
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    rules:
      # A function literal in a table must have the table's signature, whatever it returns.
      - linters: [unparam]
        path: _test\.go
        text: '\$\d+ - result .* is always nil'
formatters:
  enable:
    - gofmt
    - goimports
