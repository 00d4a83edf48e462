# Runs Dialyzer on the client, which must have been compiled. Hex is not needed for it.
root = Path.expand("..", __DIR__)

plt =
  to_charlist(
    Path.join(root, ".tools/otp-#{System.otp_release()}-elixir-#{System.version()}.plt")
  )

unless File.exists?(plt) do
  IO.puts("Building Dialyzer's table, once")
  File.mkdir_p!(Path.dirname(plt))

  folders =
    for app <- ~w(erts kernel stdlib elixir logger mix)a, do: :code.lib_dir(app) ++ ~c"/ebin"

  :dialyzer.run(analysis_type: :plt_build, output_plt: plt, files_rec: folders)
end

beams = to_charlist(Path.join(root, "elixir_client/_build/dev/lib/tenport/ebin"))
warnings = :dialyzer.run(init_plt: plt, files_rec: [beams])
for warning <- warnings, do: IO.puts(:dialyzer.format_warning(warning, filename_opt: :fullpath))
IO.puts("Dialyzer: #{length(warnings)} warnings")
System.halt(if warnings == [], do: 0, else: 1)
