{:ok, %{devices: devices}} = Tenport.info()

IO.puts(
  "Testing on #{Enum.join(devices, " and ")}. The tests that download are left to `make test-models`."
)

ExUnit.start(exclude: [:models, :installs], capture_log: true, timeout: 300_000)
