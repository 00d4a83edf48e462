{:ok, %{devices: devices}} = Tenport.info()

IO.puts(
  "Testing on #{Enum.join(devices, " and ")}. Tests tagged :models download a model; see `make test-models`."
)

ExUnit.start(exclude: [:models], capture_log: true, timeout: 300_000)
