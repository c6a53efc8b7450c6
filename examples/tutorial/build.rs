fn main() {
    roundel_codegen::build()
}
