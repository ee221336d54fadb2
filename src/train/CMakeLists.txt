bevatron_layer(train USES pipeline retrieval tasks)
