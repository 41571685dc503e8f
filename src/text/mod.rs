//! From messages to tokens, and from tokens back to text.

pub mod conversation;
pub mod message;
pub mod reply;
mod scanner;
pub mod stream;
pub mod template;
pub mod tokenizer;
pub mod vocabulary;
