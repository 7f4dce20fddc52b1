fn main() -> std::process::ExitCode {
    usher::main()
}
