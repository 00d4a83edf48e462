defmodule Tenport.MixProject do
  use Mix.Project

  def project do
    [
      app: :tenport,
      version: "0.1.0",
      description: "GPU tensors for Elixir, served by a supervised Python process",
      elixir: "~> 1.17",
      elixirc_paths: if(Mix.env() == :test, do: ["lib", "test/support"], else: ["lib"]),
      # The tests use ErlPort and telemetry if they are on ERL_LIBS.
      prune_code_paths: Mix.env() != :test,
      deps: []
    ]
  end

  def application do
    [mod: {Tenport.Application, []}, extra_applications: [:logger]]
  end
end
