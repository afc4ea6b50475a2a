fn main() -> std::process::ExitCode {
    ssd_bench::main()
}
