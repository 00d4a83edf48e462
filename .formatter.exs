[
  inputs: [
    ".formatter.exs",
    "elixir_client/mix.exs",
    "elixir_client/nx/mix.exs",
    "elixir_client/{lib,test}/**/*.{ex,exs}",
    "elixir_client/nx/{lib,test}/**/*.{ex,exs}",
    "{examples,benchmarks,scripts,protocol}/**/*.{ex,exs}"
  ]
]
