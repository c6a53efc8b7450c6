// A misspelt primitive gets a suggestion.

#[roundel::collective(AllReduce)]
fn trial(at: Ring) {
    send(chunk(at.index - 1));
    recvReduseCopy(chunk(at.index));
}

fn main() {}
